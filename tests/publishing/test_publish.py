"""`publish`, against a loopback mock of the Hub, real MLflow and real llama.cpp."""

import json
import os
import re
import shutil
import subprocess

import mlflow.transformers
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import ModelCard

import vocab_ray
from mlflow import MlflowClient
from tests.publishing.hub_mock import TOKEN, serve_mock_hub
from tests.support.processes import COMMAND
from tests.support.training_jobs import TINY_RUN
from vocab_ray import VocabRayError
from vocab_ray.cli.main import run_cli
from vocab_ray.model.loading import load_hf_tokenizer, load_model
from vocab_ray.publishing.gguf_file import validate_gguf_support, write_gguf
from vocab_ray.publishing.llama_cpp import measure_agreement, select_pre_tokenizer
from vocab_ray.publishing.ollama import render_modelfile
from vocab_ray.vocabulary.edit import VocabularyEdit

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="needs llama.cpp")
PROMPT = "Abnormality of the heart rate, which is a type of"


def set_verdict(run_directory, verdict):
    metrics = json.loads((path := run_directory / "model" / "metrics.json").read_text())
    metrics["acceptance"] |= {"verdict": verdict, "failed": ["copying"] * (verdict == "failed")}
    path.write_text(json.dumps(metrics))


@pytest.fixture(scope="module")
def original_run(models, corpus, tmp_path_factory):
    """Read-only phrases on a Qwen2, which is exported as a Llama with attention biases."""
    directory = tmp_path_factory.mktemp("publish") / "run"
    options = TINY_RUN | {"train_tokens": 0, "method": "phrases", "acceptance_documents": 1}
    vocab_ray.adapt(models["qwen2"], corpus, directory, **options)
    set_verdict(directory, "passed")
    (directory / "model" / "README.md").write_text("---\nbase_model: maker/base\n---\n# Edited card\n")
    return directory


@pytest.fixture
def run_directory(original_run, tmp_path):
    directory = shutil.copytree(original_run, tmp_path / "run", ignore=shutil.ignore_patterns("mlflow*"))
    (directory / "model" / "patients.csv").write_text("private")
    return directory


@pytest.fixture
def hub(tmp_path):
    """The client reads HF_ENDPOINT on import, so `hub.publish` runs the command in a new process."""
    with serve_mock_hub() as server:
        base_files = {"README.md": b"---\nlicense: apache-2.0\n---\n", "LICENSE.txt": b"terms", "notes.txt": b""}
        server.repositories["maker/base"] = {"private": False, "files": base_files}
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_XET": "1"}

        def publish(model, *flags, token=TOKEN):
            command = [*COMMAND, "publish", model, "--hub=team/notes", "--json", *flags]
            return subprocess.run(command, env=environment | {"HF_TOKEN": token}, capture_output=True, text=True)

        server.publish = publish
        yield server


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def test_hub_gets_a_private_repository_with_only_the_export_and_the_base_license(hub, run_directory, original_run):
    completed = hub.publish(run_directory)
    assert completed.returncode == 0, completed.stderr
    repository, result = hub.repositories["team/notes"], json.loads(completed.stdout)
    assert repository["private"]
    assert result == {"location": f"{hub.url}/team/notes", "files": sorted(repository["files"]), "verdict": "passed"}
    card = repository["files"]["README.md"]
    assert repository["files"] == read_files(original_run / "model") | {"LICENSE.txt": b"terms", "README.md": card}
    assert ModelCard(card.decode()).data.to_dict() == {"base_model": "maker/base", "license": "apache-2.0"}
    assert (run_directory / "model" / "README.md").read_text() == (original_run / "model" / "README.md").read_text()


def test_hub_upload_to_a_public_repository_needs_the_flag_and_replaces_the_earlier_model(hub, run_directory):
    earlier_files = {"model-00001-of-00002.safetensors": b"", "paper.pdf": b""}
    hub.repositories["team/notes"] = {"private": False, "files": dict(earlier_files)}
    set_verdict(run_directory, "failed")
    assert "team/notes is public; add --public" in hub.publish(run_directory, "--allow-failed").stderr
    files = hub.repositories["team/notes"]["files"]
    assert files == earlier_files
    assert hub.publish(run_directory / "model", "--allow-failed", "--public", "--license=mit").returncode == 0
    assert files.keys() & earlier_files.keys() == {"paper.pdf"}
    card = ModelCard(files["README.md"].decode())
    assert card.text.strip().startswith("**Acceptance check FAILED on copying")
    assert card.data.license == "mit"


def test_hub_upload_needs_a_license_and_a_valid_token(hub, run_directory):
    (run_directory / "model" / "README.md").write_text("---\ntags: []\n---\n# A local base")
    assert "give its id with --license" in hub.publish(run_directory).stderr
    completed = hub.publish(run_directory, "--license=mit", token="hf_expired")
    assert completed.returncode == 2
    assert "hf auth login" in completed.stderr
    assert "hf_expired" not in completed.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of"),
        ({"mlflow": "notes", "gguf": "gguf"}, "exactly one of"),
        ({"mlflow": "notes", "public": True}, "--public applies only to --hub"),
        ({"mlflow": "notes"}, "FAILED on copying. --allow-failed"),
        ({"gguf": "gguf"}, "FAILED on copying. --allow-failed"),
        ({"gguf": "run", "allow_failed": True}, "give a new or empty directory"),
    ],
)
def test_publish_rejects_invalid_requests(run_directory, monkeypatch, options, message):
    monkeypatch.chdir(run_directory.parent)
    set_verdict(run_directory, "failed")
    with pytest.raises(VocabRayError, match=message):
        vocab_ray.publish(run_directory, **options)
    assert os.listdir() == ["run"]


def test_publish_rejects_a_directory_that_is_not_an_export(run_directory):
    with pytest.raises(VocabRayError, match="is not an export"):
        vocab_ray.publish(run_directory / "stages", mlflow="notes")


def test_mlflow_version_loads_as_the_export(run_directory, original_run):
    assert vocab_ray.publish(run_directory, mlflow="notes")["location"] == "models:/notes/1"
    set_verdict(run_directory, "failed")
    assert vocab_ray.publish(run_directory, mlflow="notes", allow_failed=True)["location"] == "models:/notes/2"
    client = MlflowClient(f"sqlite:///{run_directory}/mlflow.db")
    first, second = (client.get_model_version("notes", number) for number in "12")
    assert (first.tags, second.tags) == ({"acceptance": "passed"}, {"acceptance": "failed"})
    files = read_files(run_directory / "mlflow-artifacts" / second.run_id / "artifacts" / "model")
    assert b"FAILED on copying" in files["model_card.md"]
    assert {name.removeprefix("model/") for name in files if name.startswith("model/")} == set(
        read_files(original_run / "model")
    )
    pipeline, export = mlflow.transformers.load_model(first.source), original_run / "model"
    inputs = pipeline.tokenizer(PROMPT, return_tensors="pt")
    assert inputs["input_ids"].tolist() == load_hf_tokenizer(export).encode([PROMPT])
    assert torch.equal(pipeline.model(**inputs).logits, load_model(export)(**inputs).logits)


def compute_llama_cpp_logits(path):
    command = ["llama-debug", "--model", path, "--prompt", PROMPT, "--threads", "1", "--ctx-size", "64"]
    options = ["--device", "none", "--flash-attn", "off", "--save-logits", "--logits-output-dir", path.parent]
    subprocess.run([*command, *options], capture_output=True, check=True)
    return np.fromfile(path.parent / f"llamacpp-{path.stem}.bin", np.float32)


def compute_transformers_logits(model, tokenizer):
    ids = torch.tensor([tokenizer.start_ids + tokenizer.encode([PROMPT])[0]])
    return model(ids).logits[0, -1].detach().float().numpy()


@needs_llama_cpp
def test_gguf_of_read_only_phrases_matches_transformers_in_llama_cpp(run_directory, tmp_path, capsys):
    assert run_cli(["publish", str(run_directory), f"--gguf={tmp_path / 'gguf'}"]) == 0
    assert "superbpe pre-tokenizer" in capsys.readouterr().out
    assert sorted(os.listdir(tmp_path / "gguf")) == ["Modelfile", "README.md", "model.gguf"]
    tokenizer, edit = load_hf_tokenizer(run_directory / "model"), VocabularyEdit.load(run_directory / "model")
    assert any(b" " in tokenizer.token_bytes[token_id].strip() for token_id in tokenizer.encode([PROMPT])[0])
    logits = compute_llama_cpp_logits(tmp_path / "gguf" / "model.gguf")
    assert logits == pytest.approx(
        compute_transformers_logits(load_model(run_directory / "model"), tokenizer), abs=0.01
    )
    assert not np.isin(np.argsort(-logits)[:40], edit.ids).any()  # 40 is llama.cpp's default top-k


@needs_llama_cpp
def test_gguf_is_refused_if_token_ids_differ_too_often(run_directory, write_corpus, tmp_path):
    # The base's pre-tokenizer keeps the last of several spaces with the word, and `superbpe` does not.
    corpus = write_corpus([f"Case {number}:  the  rate  is  low" for number in range(30)])
    with pytest.raises(VocabRayError, match=r"\d% of llama.cpp's token ids differ.*--max-mismatch-percent is 1;"):
        vocab_ray.publish(run_directory, gguf=tmp_path / "gguf", corpus=corpus)
    assert not (tmp_path / "gguf").exists()
    shutil.rmtree(run_directory / "stages")
    with pytest.raises(VocabRayError, match="give --corpus"):
        vocab_ray.publish(run_directory, gguf=tmp_path / "gguf")


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "model_type", "overrides", "pre_tokenizer"),
    [
        ("llama", "llama", {"rope_parameters": {
            "rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        }}, "llama-bpe"),
        ("mistral", "mistral", {"dtype": "float16"}, "default"),
        ("qwen2", "qwen2", {}, "qwen2"),
        ("qwen2", "qwen3", {"head_dim": 16, "dtype": "bfloat16"}, "qwen2"),
    ],
)  # fmt: skip
def test_gguf_architectures_match_transformers(
    models, documents, tmp_path, family, model_type, overrides, pre_tokenizer
):
    tokenizer = load_hf_tokenizer(models[family])
    shape = {key: value for key, value in tokenizer.files.config.items() if key != "model_type"}
    validate_gguf_support(config := transformers.AutoConfig.for_model(model_type, **shape | overrides))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    assert select_pre_tokenizer(config, tokenizer) == pre_tokenizer
    assert measure_agreement(config, tokenizer, pre_tokenizer, documents[:50])["mismatch_percent"] == 0
    write_gguf(tmp_path / "model.gguf", config, tokenizer, pre_tokenizer, model)
    tolerance = 0.05 if model.dtype == torch.bfloat16 else 0.01
    expected = compute_transformers_logits(model.float(), tokenizer)
    assert compute_llama_cpp_logits(tmp_path / "model.gguf") == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("model_type", "overrides", "message"), [("gpt2", {}, "not gpt2"), ("llama", {"hidden_act": "gelu"}, "is gelu")]
)
def test_gguf_rejects_what_llama_cpp_would_compute_differently(model_type, overrides, message):
    with pytest.raises(VocabRayError, match=message):
        validate_gguf_support(transformers.AutoConfig.for_model(model_type, **overrides))


def test_modelfile_has_the_delimiters_of_the_chat_template(models):
    modelfile = render_modelfile("model.gguf", load_hf_tokenizer(models["qwen2"]))
    literals = re.findall(r'{{ (".*?") }}', modelfile)
    expected = ["system: ", "<|end|>user: ", "user: ", "<|end|>assistant:", "<|end|>assistant: ", "<|end|>user: "]
    assert list(map(json.loads, literals)) == expected
    assert 'TEMPLATE """{{ .Prompt }}"""' in render_modelfile("model.gguf", load_hf_tokenizer(models["llama"]))
