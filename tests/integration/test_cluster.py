"""Three real Ray nodes on loopback, with token authentication, an S3 server and an MLflow server."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx2 as httpx
import psutil
import pyarrow.parquet as pq
import pytest
import s3fs
import yaml

import vocab_ray
from mlflow import MlflowClient
from tests.support.processes import (
    BIN,
    COMMAND,
    ROOT,
    find_free_port,
    is_listening,
    kill_process_tree,
    run_background_process,
    wait_until,
)
from tests.support.training_jobs import TINY_RUN
from vocab_ray.cluster.local_ray import _PRIVATE_ENVIRONMENT
from vocab_ray.pipeline.settings import ServeOptions
from vocab_ray.settings import parse_options

needs_minio = pytest.mark.skipif(not shutil.which("minio"), reason="needs minio, an S3 server")
USER, PASSWORD, API_KEY = "tester", "not-a-real-password", "not-a-real-key"
# `ray start` will not add a node to a Ray that is confined to loopback.
WORKER_NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = dict.fromkeys(("min_worker_port", "max_worker_port", "dashboard_agent_listen_port"), 0)
sizes = {"num_cpus": 2, "object_store_memory": 2**28}
settings = RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", **sizes, **ports)
node = Node(settings, head=False)
print("runtime started", flush=True)
signal.pause()
"""


def get_isolated_mount_prefix():
    """A command prefix that hides one node's copies of stored files from the others, where the system allows it."""
    prefix = ["unshare", "--mount", "--map-root-user", "sh", "-c", 'mount -t tmpfs own /var/tmp && exec "$@"', "sh"]
    return prefix if shutil.which("unshare") and not subprocess.run([*prefix, "true"]).returncode else []


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("nodes")
    (directory / "ray_bootstrap_config.yaml").write_text("{}")  # keeps the head from asking cloud metadata addresses
    ports = SimpleNamespace(**{name: find_free_port() for name in ("ray", "jobs", "s3", "mlflow")})
    environment = os.environ | _PRIVATE_ENVIRONMENT
    environment |= {
        "HOME": str(directory),
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "VOCAB_RAY_API_KEY": API_KEY,
        "RAY_health_check_failure_threshold": "2",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports.s3}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "MINIO_ROOT_USER"), USER),
        **dict.fromkeys(("AWS_SECRET_ACCESS_KEY", "MINIO_ROOT_PASSWORD"), PASSWORD),
    }
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))

        def start(name, *command):
            return stack.enter_context(
                run_background_process(command, directory / f"{name}.log", env=environment, cwd=ROOT)
            )

        def node(name, *command):
            process, log = start(name, *get_isolated_mount_prefix(), *command), directory / f"{name}.log"
            wait_until(lambda: "runtime started" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            return process

        start("s3", "minio", "server", directory / "s3", f"--address=127.0.0.1:{ports.s3}")
        tracking = ("mlflow", ROOT / "mlflow" / "start.sh", directory / "mlflow", ports.mlflow)
        tracker = start(*tracking)
        head = ["--head", "--block", "--node-ip-address=127.0.0.1", f"--port={ports.ray}", f"--temp-dir={scratch}"]
        head += [f"--dashboard-port={ports.jobs}", "--dashboard-agent-listen-port=0", "--object-store-memory=200000000"]
        node("head", "ray", "start", *head, "--num-cpus=0", f"--ray-client-server-port={find_free_port()}")
        workers = [node(name, "python", "-c", WORKER_NODE, f"127.0.0.1:{ports.ray}") for name in ("one", "two")]
        wait_until(lambda: is_listening(ports.mlflow) and is_listening(ports.s3))
        store = s3fs.S3FileSystem(
            key=USER, secret=PASSWORD, endpoint_url=environment["AWS_ENDPOINT_URL"], use_listings_cache=False
        )
        store.mkdir("bucket")
        yield SimpleNamespace(**locals())


def find_training_node(cluster):
    for node in cluster.workers:
        with suppress(psutil.Error):
            if any("RayTrainWorker" in " ".join(p.cmdline()) for p in psutil.Process(node.pid).children(True)):
                return node


@needs_minio
def test_the_judge_deploys_from_its_file_wants_a_key_and_scales(cluster, models, tmp_path):
    content, port = yaml.safe_load((ROOT / "actors" / "judge.yaml").read_text()), find_free_port()
    model = shutil.copytree(models["llama"], tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    content["http_options"]["port"] = port
    content["applications"][0]["args"] |= {"model": str(model), "gpus_per_replica": 0, "batch_size": 1}
    (tmp_path / "judge.yaml").write_text(yaml.safe_dump(content))
    address = f"--address=http://127.0.0.1:{cluster.ports.jobs}"
    subprocess.run(["serve", "deploy", tmp_path / "judge.yaml", address], env=cluster.environment, check=True)
    try:
        wait_until(lambda: is_listening(port))
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120)
        wait_until(lambda: http.get("/health").is_success)
        request = {"text": "The patient recovered fully. " * 40, "summary": "Recovered."}
        assert http.post("/judge", json=request, headers={"Authorization": "Bearer wrong"}).status_code == 401
        http.headers["Authorization"] = f"Bearer {API_KEY}"
        grades = http.post("/judge", json=request).json()
        assert list(grades) == ["coherence", "relevance", "faithfulness"]
        assert set(grades.values()) <= {1, 2, 3, 4, 5}
        load = {"prompt": ["a"] * 8, "max_tokens": 300}
        wait_until(lambda: http.post("/v1/completions", json=load) and http.get("/health").json()["replicas"] == 2)
    finally:
        subprocess.run(["serve", "shutdown", "--yes", address], env=cluster.environment, check=True)


@needs_minio
def test_a_submitted_recipe_outlives_a_node_and_the_tracker_with_the_same_result(
    cluster, models, corpus, task, pairs, write_table, tmp_path
):
    recipe = {"model": str(models["llama"]), "task": str(task), "splits": ["random"], "score": {"metrics": ["rouge_l"]}}
    recipe |= {"adapt": TINY_RUN | {"train_tokens": 40_000}, "variants": {"words": {"method": "words"}}}
    (path := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    inputs = {"model": models["llama"], "corpus": corpus, "pairs": write_table(pairs)}
    for local in inputs.values():
        cluster.store.put(str(local), f"bucket/{local.name}", recursive=True)
    flags = [f"--{name}=s3://bucket/{local.name}" for name, local in inputs.items()]
    flags += ["--out=s3://bucket/run", f"--tracking-uri={(uri := f'http://127.0.0.1:{cluster.ports.mlflow}')}"]
    submit = ["ray", "job", "submit", f"--address=http://127.0.0.1:{cluster.ports.jobs}"]
    submit += ["--runtime-env=jobs/runtime-env.yaml", "--", "python", "-m", "vocab_ray", "run", path, *flags]
    invalid_token_environment = cluster.environment | {"RAY_AUTH_TOKEN": "wrong"}
    assert subprocess.run(submit, env=invalid_token_environment, cwd=ROOT, capture_output=True).returncode

    job, log = cluster.start("job", *submit), cluster.directory / "job.log"
    wait_until(lambda: cluster.store.glob("bucket/run/**/optimizer.pt") or job.poll() is not None, 600)
    assert job.poll() is None, log.read_text()
    kill_process_tree(wait_until(lambda: find_training_node(cluster)))
    kill_process_tree(cluster.tracker)
    wait_until(lambda: "MLflow did not take an update" in log.read_text() or job.poll() is not None)
    cluster.start(*cluster.tracking)
    expected = vocab_ray.run(path, out=tmp_path / "here", **inputs)
    assert job.wait(600) == 0, log.read_text()

    assert json.loads(cluster.store.cat("bucket/run/metrics.json"))["splits"] == expected["splits"]
    found = json.loads(cluster.store.cat("bucket/run/variants/words/metrics.json"))
    here = json.loads((tmp_path / "here" / "variants" / "words" / "metrics.json").read_text())
    assert found["bits_per_byte"]["domain"]["ratio"] == pytest.approx(here["bits_per_byte"]["domain"]["ratio"], 1e-4)
    summaries = "summaries/random/words.parquet"
    there = pq.read_table(f"bucket/run/{summaries}", filesystem=cluster.store)
    assert there["prediction"] == pq.read_table(tmp_path / "here" / summaries)["prediction"]
    client = MlflowClient(uri)
    runs = {
        run.info.run_name: run for run in client.search_runs([client.get_experiment_by_name("vocab-ray").experiment_id])
    }
    assert runs["words"].data.tags["mlflow.parentRunId"] == runs["run"].info.run_id
    assert "report.html" in {artifact.path for artifact in client.list_artifacts(runs["run"].info.run_id)}


@needs_minio
def test_resources_that_the_cluster_can_never_have_are_refused(cluster, models, corpus, tmp_path):
    """None of its GPU nodes is running; the file is what `ray up` leaves on the head."""
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    (tmp_path / "ray_bootstrap_config.yaml").write_text(json.dumps(config))
    arguments = ["adapt", f"--model={models['llama']}", f"--corpus={corpus}", "--out=s3://bucket/never"]
    arguments += [f"--address=127.0.0.1:{cluster.ports.ray}", "--device=cuda", "--workers=17"]
    environment = cluster.environment | {"HOME": str(tmp_path)}
    result = subprocess.run([*COMMAND, *arguments], env=environment, capture_output=True, text=True, timeout=200)
    assert result.returncode == 2
    assert "needs 17 × 1 GPU, and the cluster at its largest has room for 16" in result.stderr


def test_the_cluster_file_is_valid_and_opens_nothing():
    from ray.autoscaler._private.util import validate_config

    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    validate_config(config)
    for kind in config["available_node_types"].values():
        (interface,) = kind["node_config"]["NetworkInterfaces"]
        assert interface["Groups"]
        assert not interface["AssociatePublicIpAddress"]
    assert "0.0.0.0" not in json.dumps(config)
    assert config["available_node_types"]["h100"]["min_workers"] == 0


@pytest.mark.parametrize("node", ["head", "worker"])
def test_the_cluster_file_lets_ray_set_each_workers_thread_count(node):
    command = yaml.safe_load((ROOT / "cluster.yaml").read_text())[f"{node}_start_ray_commands"][-1]
    script = f'ray() {{ echo "${{OMP_NUM_THREADS-unset}}"; }}; export OMP_NUM_THREADS=1 && ({command})'  # as `ray up`
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout == "unset\n"


def test_the_cluster_file_mounts_no_data_or_environment():
    sources = yaml.safe_load((ROOT / "cluster.yaml").read_text())["file_mounts"].values()
    paths = [ROOT / source for source in sources if not source.startswith("~")]
    assert all(path.exists() for path in paths)
    assert not any((ROOT / name).is_relative_to(path) for path in paths for name in ("data", "runs", ".venv"))


@pytest.mark.parametrize("role", ["summarizer", "judge"])
def test_each_actor_file_is_valid(role):
    from ray.serve.schema import ServeDeploySchema

    (application,) = ServeDeploySchema(**yaml.safe_load((ROOT / "actors" / f"{role}.yaml").read_text())).applications
    options = {name: value for name, value in application.args.items() if name != "model"}
    assert parse_options(ServeOptions, options).server.role == role
