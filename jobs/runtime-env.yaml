# For `ray job submit --runtime-env`, from the top of the repository. It sends this code and these recipes to the nodes,
# which already have the dependencies (see cluster.yaml).
working_dir: .
excludes: [/.git, /.venv*, /data, /docs, /notebooks, /runs, /tests, /vocab-ray-demo]
env_vars:
  HF_HUB_DISABLE_TELEMETRY: "true"
  MLFLOW_DISABLE_TELEMETRY: "true"
  RAY_ENABLE_UV_RUN_RUNTIME_ENV: "0"
