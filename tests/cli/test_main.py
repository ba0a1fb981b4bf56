"""The command line, in a subprocess where process behavior is under test."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import httpx2 as httpx
import psutil
import pytest
from huggingface_hub import errors

from tests.support.processes import COMMAND
from tests.support.training_jobs import TINY_RUN
from vocab_ray.cli.main import run_cli

TINY_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in TINY_RUN.items()]


def test_vocab_prints_only_json_and_does_not_import_torch(models, corpus, tmp_path):
    arguments = ["vocab", "--model", models["llama"], "--corpus", corpus, "--out", tmp_path, "--no-weights", "--json"]
    completed = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments], capture_output=True, text=True
    )
    assert json.loads(completed.stdout)["tokens_saved_percent"] > 10
    assert not re.search(r"\| +(torch|transformers|ray)$", completed.stderr, re.MULTILINE)


def test_audit_and_verify_print_text_results(models, corpus, tmp_path, capsys):
    assert run_cli(["audit", f"--model={models['gpt2']}", f"--corpus={corpus}"]) == 0
    assert "tokens per word" in capsys.readouterr().out
    assert run_cli(["verify", str(models["gpt2"]), f"--base={models['gpt2']}"]) == 0
    assert run_cli(["verify", str(models["gpt2"]), f"--base={models['llama']}"]) == 1
    assert "FAIL" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--corpus=/no/such/notes.csv", "does not exist"),
        ("--model=./no/such/model", "neither a directory nor a hub name"),
        ("--text-column=body", "no column 'body'"),
        ("--method=word", "--method cannot be 'word'"),
        ("--budget=-1", "--budget cannot be"),
        ("--slots=unused", "--slots cannot be"),
        ("--encoding=klingon", "no such text encoding"),
        ("--context=9999", "attends to 256"),
        ("--workers=9999", "has room for"),
        ("--include=/no/such/terms.txt", "terms.txt"),
        ("--general-corpus=/no/such/books", "does not exist"),
        ("--tracking-uri=nonsense://", "MLflow"),
    ],
)
def test_adapt_reports_invalid_option_before_ray_starts(models, corpus, tmp_path, capsys, option, cause):
    assert (
        run_cli(["adapt", f"--model={models['llama']}", f"--corpus={corpus}", f"--out={tmp_path / 'run'}", option]) == 2
    )
    output = capsys.readouterr()
    assert cause in output.err.splitlines()[-1]
    assert "Starting Ray" not in output.err
    assert not output.out


@pytest.mark.parametrize(
    ("error", "cause"), [(errors.GatedRepoError, "gated"), (errors.RepositoryNotFoundError, "no directory")]
)
def test_adapt_explains_hub_errors(corpus, tmp_path, capsys, monkeypatch, error, cause):
    def raise_hub_error(*_, **__):
        raise error("refused", response=httpx.Response(403, request=httpx.Request("GET", "http://127.0.0.1")))

    monkeypatch.setattr("huggingface_hub.snapshot_download", raise_hub_error)
    assert run_cli(["adapt", "--model=owner/model", f"--corpus={corpus}", f"--out={tmp_path}"]) == 2
    assert cause in capsys.readouterr().err


def build_clean_environment(home):
    removed_prefixes = ("RAY_", "MLFLOW_", "GLOO_", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "AWS_")
    return {name: value for name, value in os.environ.items() if not name.startswith(removed_prefixes)} | {
        "HOME": str(home)
    }


def get_network_isolation_prefix():
    """Return a command prefix that leaves only loopback, so that a regression cannot reach the network."""
    prefix = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not all(map(shutil.which, ("unshare", "ip", "strace"))) or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("needs Linux network namespaces, iproute2 and strace")
    return prefix


def test_adapt_uses_only_loopback(models, corpus, tmp_path):
    (home := tmp_path / "home").mkdir()
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-yy", "-e", "trace=connect,listen", "-o", tmp_path / "calls"]
    arguments = ["adapt", "--model", models["llama"], "--corpus", corpus, "--out", tmp_path / "run", *TINY_FLAGS]
    arguments.append("--address=local")  # one worker would otherwise start no Ray
    command = [*get_network_isolation_prefix(), *trace, *COMMAND, *arguments]
    assert subprocess.run(command, env=build_clean_environment(home)).returncode in (0, 3)  # 3: failed its check
    calls = (tmp_path / "calls").read_text()
    contacted = re.findall(r'connect\(.*(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls)
    listening = re.findall(r"listen\(\d+<TCP(?:v6)?:\[\[?(.*?)\]?:\d+\]>", calls)
    assert contacted
    assert listening
    assert {*contacted, *listening} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not [path for path in home.rglob("*") if path.is_file() and "matplotlib" not in path.parts]


def test_adapt_leaves_no_process_after_sigint_and_resumes(models, corpus, tmp_path, capsys):
    output_directory = tmp_path / "run"
    arguments = [
        "adapt",
        "--model",
        models["llama"],
        "--corpus",
        corpus,
        "--out",
        output_directory,
        *TINY_FLAGS,
        "--train-tokens=50000",
    ]
    terminal_options = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(
        [*COMMAND, *arguments, "--address=local"], stderr=subprocess.PIPE, text=True, **terminal_options
    ) as process:
        assert any(re.match("After [1-9]", line) for line in process.stderr)
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        assert "interrupted" in process.communicate(timeout=120)[1]
        assert process.returncode == 130
    time.sleep(0.5)
    assert children
    assert not [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]
    assert not (output_directory / "model").exists()
    assert run_cli([*map(str, arguments)]) in (0, 3)
    assert "resuming after" in capsys.readouterr().err
    assert (output_directory / "report.html").exists()


def test_vocab_joins_external_cluster_and_leaves_it_running(shared_ray, models, corpus, tmp_path):
    ray = shared_ray.connect()
    address = f"--address={ray.get_runtime_context().gcs_address}"
    arguments = ["vocab", "--model", models["gpt2"], "--corpus", corpus, "--out", tmp_path, address, "--no-weights"]
    completed = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    assert "Starting Ray" not in completed.stderr
    assert (tmp_path / "tokenizer.json").exists()
    assert ray.get(ray.remote(lambda: "alive").remote()) == "alive"
