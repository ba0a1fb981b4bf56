"""The export guarantees that concern the weights, checked on a stock load."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from vocab_ray.model.file_checks import run_file_checks
from vocab_ray.storage.files import read_versioned_json, write_json
from vocab_ray.vocabulary.checks import InvariantCheck
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

FORMAT_VERSION = 1
REFERENCE_OUTPUT_FILE = "training_probe.json"
_REFERENCE_TEXT = "The committee met on Tuesday, and after a long discussion of the results it agreed that the study of"
# Merging adapters into 16-bit weights and running other kernels moves a token's loss by a few hundredths of a nat.
_TOLERANCE_NATS, _RELATIVE_TOLERANCE = 0.05, 0.02
_HEAD_SIZE_FIELDS = ("vocab_size", "unpadded_vocab_size", "output_vocab_size")
_SEARCH_STEP_COUNT, _MAX_SEARCHED_ROWS = 32, 64
_ROUNDING_TOLERANCE = 2**-7  # of a row's norm; bfloat16 has 8 significant bits


@dataclass(frozen=True)
class ReferenceOutput:
    """A text that quotes no document, with its token ids and the trainer's loss on each."""

    text: str
    ids: list[int]
    nats: list[float]

    def save(self, directory: Path) -> None:
        write_json(directory / REFERENCE_OUTPUT_FILE, {"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def load(cls, directory: Path) -> "ReferenceOutput":
        stored = read_versioned_json(directory / REFERENCE_OUTPUT_FILE, FORMAT_VERSION)
        return cls(stored["text"], stored["ids"], stored["nats"])


def build_reference_text(base: ModelTokenizer, edit: VocabularyEdit) -> str:
    rows = edit.rows[:: len(edit.rows) // 12 + 1]
    return _REFERENCE_TEXT + "".join(base.token_to_bytes(row.token).decode(errors="ignore") for row in rows)


@torch.no_grad()
def compute_reference_nll(model: Any, ids: Sequence[int]) -> list[float]:
    """Return the negative log-likelihood of each id after the first. An encoder reads only the first id."""
    inputs = torch.tensor(ids, device=model.device)
    model_inputs = {"input_ids": inputs[None, :-1]}
    if model.config.is_encoder_decoder:
        model_inputs = {"input_ids": inputs[None, :1], "labels": inputs[None, 1:]}
    logits = model(**model_inputs, use_cache=False).logits[0].float()
    return torch.nn.functional.cross_entropy(logits, inputs[1:], reduction="none").tolist()


def are_losses_close(first: Sequence[float], second: Sequence[float]) -> bool:
    total_error = sum(abs(first_nats - second_nats) for first_nats, second_nats in zip(first, second, strict=True))
    return total_error <= _TOLERANCE_NATS * len(first) + _RELATIVE_TOLERANCE * sum(first)


@torch.no_grad()
def count_selectable_ids(output_layer: Any, ids: Sequence[int]) -> int:
    """Count the `ids` for which a search finds a hidden state that makes their logit exceed every other id's.

    No such state exists for a row in the convex hull of the other rows. Frank-Wolfe steps approach the hull's nearest
    point, and test the direction from it to the row. Unlike sample prompts, this covers states that no test text gives.
    """
    matrix = output_layer.weight.float()
    is_listed = torch.zeros(len(matrix), dtype=torch.bool, device=matrix.device)
    is_listed[list(ids)] = True
    rows, id_counts = matrix[is_listed].unique(dim=0, return_counts=True)
    # An export has one distinct row. After other training, the largest rows are the likeliest to be selected.
    searched = rows.norm(dim=1).argsort(descending=True)[:_MAX_SEARCHED_ROWS]
    rows, id_counts = rows[searched], id_counts[searched]
    nearest, is_selectable = (
        matrix[is_listed.int().argmin()].expand_as(rows),
        torch.zeros_like(id_counts, dtype=torch.bool),
    )
    for _ in range(_SEARCH_STEP_COUNT):
        hidden = rows - nearest
        competitors = matrix[(hidden @ matrix.T).masked_fill(is_listed, -torch.inf).argmax(1)]
        margins = ((rows - competitors) * hidden).sum(1)
        is_selectable |= margins > _ROUNDING_TOLERANCE * rows.norm(dim=1) * hidden.norm(dim=1)
        steps = competitors - nearest
        step_sizes = ((steps * hidden).sum(1) / steps.square().sum(1)).nan_to_num(0).clamp(0, 1)
        nearest = nearest + step_sizes[:, None] * steps
    bias = getattr(output_layer, "bias", None)
    high_bias_count = 0 if bias is None else int((bias[is_listed] > bias[~is_listed].min()).sum())
    return max(int(id_counts[is_selectable].sum()), high_bias_count)


def run_model_checks(model: Any, adapted: ModelTokenizer, base: ModelTokenizer) -> list[InvariantCheck]:
    sizes = [len(model.get_input_embeddings().weight), len(model.get_output_embeddings().weight)]
    edit = VocabularyEdit.load_or_empty(adapted)
    # Some bases have no row for their last special tokens, as the text-only Gemma 3 has none for its image token.
    kept_special_ids = {i for i in base.added_ids - set(edit.ids) if i >= min(sizes)}
    missing_row_count = len(set(range(min(sizes), len(adapted.tokens))) - kept_special_ids)
    min_size = min(base.files.get_config_value(name) or math.inf for name in _HEAD_SIZE_FIELDS)
    min_size = min(min_size, base.embedding_rows)
    checks = [
        InvariantCheck(1, "Every token has its embedding rows", missing_row_count, len(adapted.tokens)),
        InvariantCheck(3, "No matrix shrank", sum(size < min_size for size in sizes), len(sizes)),
        *run_file_checks(adapted.files, base.files),
    ]
    if missing_row_count:
        return checks
    if edit.is_read_only and edit.rows:
        selectable_count = count_selectable_ids(model.get_output_embeddings(), edit.ids)
        checks.append(InvariantCheck(1, "No new token can be the greedy choice", selectable_count, len(edit.rows)))
    reference = (
        ReferenceOutput.load(adapted.files.directory)
        if (adapted.files.directory / REFERENCE_OUTPUT_FILE).exists()
        else None
    )
    ids = adapted.start_ids + adapted.encode([reference.text if reference else _REFERENCE_TEXT])[0]
    nats = compute_reference_nll(model, ids)
    checks.append(
        InvariantCheck(1, "Stock transformers loads and runs it", sum(not math.isfinite(n) for n in nats), len(nats))
    )
    if reference:
        is_same = ids == reference.ids and are_losses_close(reference.nats, nats)
        checks.append(InvariantCheck(1, "It gives the ids and probabilities that were trained", int(not is_same), 1))
    return checks
