"""Refusing, before any training, an architecture that the trainer would get wrong."""

from typing import Any

import torch

from vocab_ray.errors import VocabRayError, find_memory_error, get_first_line
from vocab_ray.model.checks import are_losses_close, compute_reference_nll
from vocab_ray.train.embeddings import DenseEmbeddings
from vocab_ray.train.loss import compute_cross_entropy
from vocab_ray.train.model import AdaptedModel
from vocab_ray.train.packing import Batch
from vocab_ray.train.probes import build_probe_batch

_DOCUMENT_LENGTHS = [12, 14]  # close enough to be padded into one call
_FLOAT32_TOLERANCE_NATS = 2e-3


def validate_trainable(model: Any) -> None:
    """Raise unless the trainer reproduces the model's own loss, and can differentiate it."""
    try:
        cause = _find_training_fault(model)
    except Exception as error:  # every architecture fails in its own way
        if find_memory_error(error):
            raise
        cause = f"it raises {type(error).__name__}: {get_first_line(error)}"
    if cause:
        raise VocabRayError(
            f"The {model.config.model_type} architecture cannot be trained, because {cause}; `vocab` still works."
        )


@torch.inference_mode(False)
def _find_training_fault(model: Any) -> str | None:
    if not isinstance(model.get_output_embeddings(), torch.nn.Linear):
        return "its output layer is not one linear layer"
    if not isinstance(model.get_input_embeddings(), torch.nn.Embedding):
        return "its input layer is not one embedding matrix"
    documents = [ids.tolist() for ids in build_probe_batch(model, _DOCUMENT_LENGTHS).ids.split(_DOCUMENT_LENGTHS)]
    expected = compute_reference_nll(model, documents[0])
    if not (model.config.is_encoder_decoder or _is_causal(model, documents[0], expected)):
        return "its tokens attend to later ones"
    row_ids = sorted(set(documents[0][::2]))
    layers = {"input": model.get_input_embeddings(), "output": model.get_output_embeddings()}
    adapted = AdaptedModel(model, row_ids, {name: DenseEmbeddings(x.weight[row_ids]) for name, x in layers.items()})
    # In reverse, so that the compared document follows another.
    if not _are_equal(model, expected, adapted.compute_token_nll(documents[::-1], [1, 1])[1].tolist()):
        return "its logits are not a scaled or soft-capped linear function of its hidden states"
    loss = adapted(Batch.from_documents(documents, [1, 1]), compute_cross_entropy)
    (gradient,) = torch.autograd.grad(loss, adapted.get_trainable_parameters()["rows.input.plain"])
    return None if gradient.isfinite().all() else "its gradient is not finite"


def _is_causal(model: Any, ids: list[int], nats: list[float]) -> bool:
    length = len(ids) // 2
    changed = compute_reference_nll(model, ids[:length] + ids[: length - 1 : -1])
    return _are_equal(model, nats[: length - 1], changed[: length - 1])


def _are_equal(model: Any, expected: list[float], actual: list[float]) -> bool:
    if model.dtype != torch.float32:
        return are_losses_close(expected, actual)
    return all(abs(a - b) <= _FLOAT32_TOLERANCE_NATS for a, b in zip(expected, actual, strict=True))
