# A CPU head with H100 workers on AWS that come and go with the load: `ray up cluster.yaml`. See docs/cluster.md.
# Fill in the four REPLACE values first. No node gets a public address, so run it from inside the VPC or over a VPN.
cluster_name: vocab-ray
max_workers: 2
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  use_internal_ips: true
  cache_stopped_nodes: false  # a stopped node's disk would keep documents

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 12}  # of 16; the rest is for Ray and MLflow
    node_config: &node
      InstanceType: m6i.4xlarge
      ImageId: ami-REPLACE  # Deep Learning Base OSS Nvidia Driver GPU AMI, Ubuntu 24.04
      # Your own security group. Without one, Ray makes a group that opens SSH to the whole internet.
      NetworkInterfaces:
        - {DeviceIndex: 0, AssociatePublicIpAddress: false, SubnetId: subnet-REPLACE, Groups: [sg-REPLACE]}
      IamInstanceProfile: {Name: REPLACE}
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 1000, VolumeType: gp3, Encrypted: true}}
  h100:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 192, GPU: 8}
    node_config:
      <<: *node
      InstanceType: p5.48xlarge

# Not the whole checkout: `ray up` hashes every file under a mount, even those that rsync excludes.
file_mounts:
  ~/vocab-ray/vocab_ray: vocab_ray
  ~/vocab-ray/actors: actors
  ~/vocab-ray/jobs: jobs
  ~/vocab-ray/mlflow/start.sh: mlflow/start.sh
  ~/vocab-ray/pyproject.toml: pyproject.toml
  ~/vocab-ray/constraints.txt: constraints.txt
  ~/vocab-ray/README.md: README.md
  ~/vocab-ray/LICENSE: LICENSE
  ~/.ray/auth_token: ~/.ray/auth_token
  ~/.cache/huggingface/token: ~/.cache/huggingface/token  # each node fetches gated models itself
cluster_synced_files: []
rsync_exclude: ["**/__pycache__"]
rsync_filter: [.gitignore]

setup_commands:
  - python3 -m pip install --quiet --break-system-packages uv
  - test -d ~/env || python3 -m uv venv --seed --python 3.14 ~/env
  # Workers install when they boot, and must get what the head has. vLLM pins its own torch.
  - >-
    cd ~/vocab-ray && ~/env/bin/pip install --quiet ".[deepspeed,s3,vllm]" vllm==0.36.0
    $(grep -E '^(deepspeed|pyarrow|ray|transformers)==' constraints.txt)
  - >-
    grep -q RAY_AUTH_MODE ~/.bashrc || echo 'export PATH=~/env/bin:$PATH RAY_AUTH_MODE=token
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

# `ray up` exports OMP_NUM_THREADS=1. Only if it is unset does a worker get a thread for each CPU that it reserves.
head_start_ray_commands:
  - ray stop
  - (setsid nohup flock -n ~/mlflow.lock ~/vocab-ray/mlflow/start.sh ~/mlflow-records >> ~/mlflow.log 2>&1 &)
  - >-
    ulimit -n 65536; unset OMP_NUM_THREADS; MLFLOW_TRACKING_URI=http://127.0.0.1:5000
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; unset OMP_NUM_THREADS; ray start --address=$RAY_HEAD_IP:6379
