"""Every architecture either exports what was trained, or is refused before training.

The main families always run. `ALL_ARCHITECTURES=docs/architectures.md pytest` on this file runs every causal
architecture of the installed transformers, which takes minutes, and writes the table there.
"""

import os
import shutil
from pathlib import Path

import pytest
import transformers

import vocab_ray
from tests.support.architecture_check import TOLERANCE_NATS, VOCABULARY_SIZE, measure_export_error
from tests.support.architectures import ARCHITECTURES, UNBUILT, build_architecture
from tests.support.training_jobs import TINY_RUN
from vocab_ray import VocabRayError
from vocab_ray.model.checks import ReferenceOutput, compute_reference_nll
from vocab_ray.model.loading import load_model

TABLE_PATH = os.environ.get("ALL_ARCHITECTURES")
PACKED = ["llama", "mistral", "qwen2", "qwen3_moe", "gemma3", "gemma4", "granite", "phi3", "olmo3"]
PADDED = ["qwen3_next", "qwen3_5", "gemma2", "gpt_oss"]
REFUSED = ["xlnet"]
_PACKED_ROW, _PADDED_ROW = "Supported, with packed documents", "Supported, with padded documents"


@pytest.fixture(scope="module")
def outcomes():
    yield (outcomes := {f"Not tested: {reason}": names for reason, names in UNBUILT.items()})
    if TABLE_PATH:
        path, marker = Path(TABLE_PATH), "| Result in transformers"
        names = [_PACKED_ROW, _PADDED_ROW, *sorted(outcomes.keys() - {_PACKED_ROW, _PADDED_ROW}, reverse=True)]
        rows = [
            f"| {name} | {len(outcomes[name])} | {', '.join(outcomes[name])} |" for name in names if name in outcomes
        ]
        header = [f"{marker} {transformers.__version__} | Count | `model_type` |", "|---|---|---|"]
        path.write_text(path.read_text().partition(marker)[0] + "\n".join([*header, *rows, ""]))


@pytest.mark.parametrize(
    "model_type",
    [name for name in ARCHITECTURES if not any(name in names for names in UNBUILT.values())]
    if TABLE_PATH
    else PACKED + PADDED + REFUSED,
)
def test_the_export_has_the_trained_losses_or_is_refused(model_type, outcomes, tmp_path):
    build_architecture(model_type, VOCABULARY_SIZE, tmp_path / "base")
    try:
        is_packed, error = measure_export_error(tmp_path / "base", tmp_path / "export")
    except VocabRayError as refusal:
        assert model_type not in PACKED + PADDED
        assert not (tmp_path / "export").exists()
        reason = str(refusal).split("because ")[-1].split("exported: ")[-1].split(";")[0].split(":")[0]
        outcomes.setdefault(f"Refused: {reason.removesuffix('.')}", []).append(model_type)
        return
    assert error < TOLERANCE_NATS
    assert model_type not in REFUSED + (PADDED if is_packed else PACKED)
    outcomes.setdefault(_PACKED_ROW if is_packed else _PADDED_ROW, []).append(model_type)


@pytest.mark.parametrize("model_type", ["gemma4", "qwen3_next"])
def test_adapt_runs_every_stage(models, corpus, tmp_path, model_type):
    shutil.copytree(models["llama"], base := tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    build_architecture(model_type, VOCABULARY_SIZE, base)
    options = TINY_RUN | {"train_tokens": 2560, "eval_tokens": 400}
    assert vocab_ray.adapt(base, corpus, tmp_path / "run", **options)["training"]["tokens"] == 2560
    reference = ReferenceOutput.load(tmp_path / "run/model")
    nats = compute_reference_nll(load_model(tmp_path / "run/model"), reference.ids)
    assert nats == pytest.approx(reference.nats, abs=TOLERANCE_NATS)
