"""`serve` in a subprocess, on real Ray Serve."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import httpx2 as httpx
import openai
import psutil
import pyarrow.parquet as pq
import pytest

import vocab_ray
from tests.support.processes import COMMAND, find_free_port, run_background_process, wait_until
from tests.support.training_jobs import TINY_RUN
from vocab_ray import VocabRayError
from vocab_ray.cluster.serve import ReplicaConfig, build_serve_application

SECRET = "Zebulon Quillfeather"
LONG_COMPLETION_REQUEST = {"prompt": "a", "max_tokens": 250, "temperature": 0}


@pytest.fixture(scope="module")
def server(models, corpus, task, pairs, tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("served"), find_free_port()
    vocab_ray.adapt(models["llama"], corpus, directory / "run", **TINY_RUN)
    (pool := directory / "pool.jsonl").write_text("\n".join(map(json.dumps, pairs[10:])))
    options = {"model": directory / "run" / "model", "task": task, "demonstrations": pool}
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [*COMMAND, "serve", *flags, f"--port={port}", "--batch-size=4", "--max-waiting=8"]
    with (
        run_background_process(command, log := directory / "log") as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}") as http,
    ):
        wait_until(lambda: "Serving" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        http.timeout = 120
        yield SimpleNamespace(http=http, port=port, options=options, process=process, log=log)
        children = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait(120) == 0
        wait_until(lambda: all(not child.is_running() or child.status() == "zombie" for child in children), 20)


def read_metric(server, name):
    return float(re.search(rf"^vocab_ray_{name} (.*)", server.http.get("/metrics").text, re.MULTILINE)[1])


def test_summarize_route_matches_summarize_command_streamed_or_not(server, pairs, write_table, tmp_path):
    vocab_ray.summarize(pairs=write_table(pairs[:6]), out=tmp_path / "out.parquet", **server.options)
    expected = [row["prediction"] for row in pq.read_table(tmp_path / "out.parquet").to_pylist()]
    with ThreadPoolExecutor(6) as pool:
        responses = list(
            pool.map(lambda pair: server.http.post("/summarize", json={"text": pair["source"]}).json(), pairs[:6])
        )
    assert [response["summary"] for response in responses] == expected
    assert any(expected)
    assert sum(response["tokens_saved"] for response in responses) > 0
    streamed = server.http.post("/summarize", json={"text": pairs[0]["source"], "stream": True}).text
    *deltas, last = (json.loads(event) for event in re.findall(r"^data: (\{.*)", streamed, re.MULTILINE))
    assert "".join(event["delta"] for event in deltas) == expected[0]
    assert last == responses[0]


def test_summarize_route_chunks_long_document(server, write_table, tmp_path):
    text = f"{SECRET} " * 200
    vocab_ray.summarize(pairs=write_table([{"source": text}]), out=tmp_path / "out.parquet", **server.options)
    (expected,) = pq.read_table(tmp_path / "out.parquet").to_pylist()
    response = server.http.post("/summarize", json={"text": text}).json()
    assert (response["summary"], response["chunks"]) == (expected["prediction"], expected["chunks"])
    assert response["chunks"] > 8  # more than --max-waiting
    streamed = server.http.post("/summarize", json={"text": text, "stream": True}).text
    assert json.loads(re.findall(r"^data: (\{.*)", streamed, re.MULTILINE)[-1]) == response


def test_completions_route_works_with_openai_client(server):
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none", max_retries=0)
    request = {"model": client.models.list().data[0].id, "prompt": "An abnormality of", "max_tokens": 12}
    completion = client.completions.create(**request, temperature=0)
    assert (completion.usage.completion_tokens, completion.choices[0].finish_reason) == (12, "length")
    chunks = client.completions.create(**request, temperature=0, stream=True)
    assert "".join(part.choices[0].text for part in chunks) == completion.choices[0].text
    first, repeated, other = (client.completions.create(**request, seed=seed).choices[0].text for seed in (1, 1, 2))
    assert first == repeated != other
    with pytest.raises(openai.BadRequestError, match="too long"):
        client.completions.create(**request | {"prompt": "word " * 500})


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "one JSON object"),
        (b'{"text": "caf\xe9"}', 400, "UTF-8"),
        (b'{"text": " "}', 400, "text: it is empty"),
        (b'{"text": 5}', 400, "text: .* string"),
        (b'{"txt": "a"}', 400, "did you mean text"),
        (b'{"text": "a", "query": "b"}', 400, "takes none"),
        (b" " * 9_000_000, 413, "limit of 8 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_summarize_route_rejects_invalid_body(server, body, status, cause):
    response = server.http.post("/summarize", content=body)
    assert response.status_code == status
    assert re.search(cause, response.json()["error"]["message"])


def test_access_policy_rejects_cross_origin_requests(server):
    for headers in {"Origin": "http://elsewhere.example"}, {"Host": "elsewhere.example"}:
        assert server.http.post("/summarize", json={"text": "a"}, headers=headers).status_code == 403


def test_server_returns_503_when_queue_is_full(server):
    with ThreadPoolExecutor(40) as pool:
        responses = list(
            pool.map(lambda _: server.http.post("/v1/completions", json=LONG_COMPLETION_REQUEST), range(40))
        )
    assert {response.status_code for response in responses} == {200, 503}
    assert len({response.json()["choices"][0]["text"] for response in responses if response.is_success}) == 1


def test_server_aborts_generation_on_disconnect(server):
    initial_token_count, body = (
        read_metric(server, 'tokens_total{kind="written"}'),
        json.dumps(LONG_COMPLETION_REQUEST | {"prompt": ["a"] * 12}),
    )
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        wait_until(lambda: read_metric(server, "generations"))
    wait_until(lambda: not read_metric(server, "generations"))
    assert read_metric(server, 'tokens_total{kind="written"}') < initial_token_count + 12 * 250


def test_server_listens_on_loopback_and_logs_no_document(server):
    assert server.http.post(f"/summarize?q={SECRET}", json={"text": SECRET}).is_success
    processes = psutil.Process(server.process.pid).children(recursive=True)
    listening = {
        connection.laddr.ip
        for process in processes
        for connection in process.net_connections("tcp")
        if connection.status == "LISTEN"
    }
    assert listening
    assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    log_directories = {
        Path(file.path).parent for process in processes for file in process.open_files() if "/logs/" in file.path
    }
    logs = [server.log, *(path for directory in log_directories for path in directory.rglob("*") if path.is_file())]
    assert len(logs) > 5
    assert not [path for path in logs if b"Quillfeather" in path.read_bytes()]


def test_server_restarts_killed_replica(server):
    expected = server.http.post("/summarize", json={"text": "A short note."}).json()
    processes = psutil.Process(server.process.pid).children(recursive=True)
    (replica,) = (process for process in processes if re.search("ServeReplica.*:model", " ".join(process.cmdline())))
    replica.kill()
    wait_until(lambda: server.http.get("/health").status_code == 503)
    wait_until(lambda: server.http.get("/health").is_success)
    assert server.http.post("/summarize", json={"text": "A short note."}).json() == expected


def test_deployments_let_requests_finish_before_a_replica_stops():
    application = build_serve_application([Mock()], Mock(), ReplicaConfig(1, 2, 4, 8, 1, 0))
    front = application._bound_deployment
    for deployment in front, front.init_args[0]._bound_deployment:
        assert deployment._deployment_config.graceful_shutdown_timeout_s >= 600


def test_serve_validates_host_and_port_before_ray_starts(server, models, monkeypatch):
    monkeypatch.delenv("VOCAB_RAY_API_KEY", raising=False)
    with pytest.raises(VocabRayError, match="needs an API key"):
        vocab_ray.serve(models["llama"], host="0.0.0.0")
    with pytest.raises(VocabRayError, match="already in use"):
        vocab_ray.serve(models["llama"], port=server.port)
