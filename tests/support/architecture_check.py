"""Training and exporting one tiny architecture, and comparing the export's own losses with the trainer's."""

from pathlib import Path

import numpy as np
import torch

from vocab_ray.model.checks import compute_reference_nll
from vocab_ray.model.export import export_model, validate_exportable
from vocab_ray.model.loading import load_model
from vocab_ray.model.resizing import resize_embeddings
from vocab_ray.model.rows import init_mean_embeddings
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.train.distillation import ReadingLoss
from vocab_ray.train.embeddings import DenseEmbeddings, FrozenEmbeddings
from vocab_ray.train.lora import find_adaptable_layers
from vocab_ray.train.model import AdaptedModel
from vocab_ray.train.optimizers import build_optimizers
from vocab_ray.train.packing import Batch, Example, pack_examples
from vocab_ray.train.parallelize import DataParallelBackend
from vocab_ray.train.validation import validate_trainable
from vocab_ray.vocabulary.edit import ADDED, UNDER_TRAINED, ChangedRow, VocabularyEdit

VOCABULARY_SIZE, TOLERANCE_NATS = 1504, 1e-4
# One reused id and three added ones, so that the matrices grow to an unaligned size.
_ROWS = [(900, UNDER_TRAINED)] + [(VOCABULARY_SIZE + index, ADDED) for index in range(3)]
EDIT = VocabularyEdit(
    VOCABULARY_SIZE,
    tuple(ChangedRow(i, str(i), (200 + i % 7, 300 + i % 5), 1, None, reason) for i, reason in _ROWS),
    (),
    is_read_only=True,
)
_DOCUMENT_LENGTHS = (9, 30, 26, 40)  # three exceed the tiny models' sliding window


def measure_export_error(base_directory: Path, output_directory: Path) -> tuple[bool, float]:
    """Return whether documents were packed, and the largest error in a document's mean loss. Raises if refused."""
    files, model = ModelFiles.from_directory(base_directory), load_model(base_directory)
    validate_trainable(model)
    validate_exportable(files, EDIT, [*find_adaptable_layers(model)])
    model = load_model(base_directory)
    initial_values = init_mean_embeddings(model, EDIT)
    resize_embeddings(model, EDIT)
    start = initial_values["input"]["start"]
    output_start = initial_values.get("output", initial_values["input"])["start"]
    rows = {"input": DenseEmbeddings(start), "output": FrozenEmbeddings(output_start)}
    adapted, rng = AdaptedModel(model, EDIT.ids, rows).add_adapters(4, 2.0), np.random.default_rng(0)
    documents = [[200, *EDIT.ids, *rng.integers(200, 700, length - 5).tolist()] for length in _DOCUMENT_LENGTHS]
    examples = [Example(ids, [index > 5 for index in range(len(ids))]) for ids in documents]
    batch, before = (
        Batch.from_packed_rows(pack_examples(examples, 80, 1)),
        adapted.compute_token_nll(documents, [1] * 4),
    )
    backend = DataParallelBackend(adapted, build_optimizers(adapted, "muon", 1e-2, 1e-2))
    for _ in range(2):
        backend.step(ReadingLoss(EDIT, torch.tensor(1 / adapted.head.weight.shape[1])), [batch], 80)
    expected = adapted.compute_token_nll(documents, [1] * 4)
    assert (torch.cat(expected) - torch.cat(before)).abs().max() > 10 * TOLERANCE_NATS, "training changed nothing"
    output_directory.mkdir()
    export_model(files, EDIT, adapted.export_state_dict(), EDIT.ids, 2.0, output_directory)
    exported = load_model(output_directory)
    actual = [torch.tensor(compute_reference_nll(exported, ids)) for ids in documents]
    return adapted.is_packed, max(float((a - e).mean().abs()) for a, e in zip(actual, expected, strict=True))
