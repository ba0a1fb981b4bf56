"""Initializing new embedding rows from each token's base pieces.

An input row should act like the token's last piece. An output row should score like its first piece, minus the
probability that the piece continues differently. A tied row takes the output row's value along the principal
components of the final hidden states, which determine the logits, and the input row's value elsewhere.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vocab_ray.model.loading import has_tied_embeddings
from vocab_ray.vocabulary.edit import VocabularyEdit

# For each trained matrix ("input", and "output" if untied), the arguments of `ReparameterizedEmbeddings`.
EmbeddingInit = dict[str, dict[str, Tensor]]

_MAX_PRINCIPAL_COMPONENTS = 256
_LAST_WEIGHT, _FIRST_WEIGHT = 0.3, 0.5
_IMPROBABLE_ROW_COUNT = 64


def _get_embedding_matrices(model: Any) -> dict[str, Tensor]:
    matrices = {"input": model.get_input_embeddings().weight}
    return matrices if has_tied_embeddings(model) else matrices | {"output": model.get_output_embeddings().weight}


def _gather_piece_rows(matrix: Tensor, pieces: Sequence[Sequence[int]]) -> Tensor:
    """Return the rows of each token's first piece and last piece, and the mean of all its pieces."""
    parts = (matrix[list(token)].float() for token in pieces)
    return torch.stack([torch.stack([rows[0], rows[-1], rows.mean(0)]) for rows in parts], dim=1).cpu()


def init_mean_embeddings(model: Any, edit: VocabularyEdit) -> EmbeddingInit:
    pieces = [row.pieces for row in edit.rows]
    return {
        name: {"start": _gather_piece_rows(matrix, pieces)[2]}
        for name, matrix in _get_embedding_matrices(model).items()
    }


def init_existing_embeddings(model: Any, ids: Sequence[int], *, is_read_only: bool = False) -> EmbeddingInit:
    """Initialize rows that were trained before with their current values."""
    rows = {name: matrix[list(ids)].float().cpu() for name, matrix in _get_embedding_matrices(model).items() if ids}
    return {
        name: {"start": values}
        if name == "output" and is_read_only
        else {
            "start": values,
            "parts": torch.zeros_like(values)[None],
            "size": values.std(),
            "shares": torch.zeros(len(values)),
        }
        for name, values in rows.items()
    }


def _compute_log_continuation_probs(edit: VocabularyEdit, token_counts: np.ndarray) -> Tensor:
    """Return the log-probability that each token's first piece continues as that token."""
    first = np.arange(len(token_counts))
    first[edit.ids] = [row.pieces[0] for row in edit.rows]
    first_piece_counts = np.bincount(first, token_counts, len(token_counts))[first[edit.ids]]
    return torch.tensor(np.log((token_counts[edit.ids] + 0.5) / (first_piece_counts + 1)), dtype=torch.float32)


def _compute_improbable_row(model: Any, edit: VocabularyEdit, mean_state: Tensor) -> Tensor:
    """Return the mean of the least probable kept output rows.

    Its logit is the mean of their logits in every context, so greedy decoding never selects it, and its probability is
    at most their mean probability. This needs no bias or logit processor, so it holds in every runtime.
    """
    matrix = model.get_output_embeddings().weight
    mean_logits = (matrix @ mean_state.to(matrix)).float()
    mean_logits[[token_id for token_id in edit.ids if token_id < len(matrix)]] = torch.inf
    return matrix[mean_logits.topk(_IMPROBABLE_ROW_COUNT, largest=False).indices].float().mean(0).cpu()


def init_calibrated_embeddings(
    model: Any, edit: VocabularyEdit, hidden: Tensor, token_counts: np.ndarray
) -> EmbeddingInit:
    """Initialize rows from final `hidden` states on domain text, and `token_counts` after the edit."""
    hidden = hidden.float().cpu()
    moment, mean_state = hidden.T @ hidden / len(hidden), hidden.mean(0)
    variances, directions = torch.linalg.eigh(moment)
    component_count = min(_MAX_PRINCIPAL_COMPONENTS, len(moment) // 2)
    mean_variance, variances, directions = (
        variances.mean(),
        variances[-component_count:].clamp(min=1e-12),
        directions[:, -component_count:],
    )
    # The model has no output bias, but a step along this direction raises a token's score by 1 in nearly any context.
    logit_bias_direction = torch.linalg.solve(moment + mean_variance * torch.eye(len(moment)), mean_state)
    logit_bias_direction /= logit_bias_direction @ mean_state
    log_probs = _compute_log_continuation_probs(edit, token_counts)

    initial_values: EmbeddingInit = {}
    for name, matrix in _get_embedding_matrices(model).items():
        first, last, mean = parts = _gather_piece_rows(matrix, [row.pieces for row in edit.rows])
        sample = matrix[:: len(matrix) // 4096 + 1].float().cpu()
        input_rows, output_rows = mean.lerp(last, _LAST_WEIGHT), mean.lerp(first, _FIRST_WEIGHT)
        common = {"parts": parts - sample.mean(0), "size": sample.std(0).mean(), "shares": log_probs}
        if name == "input" and edit.is_read_only:
            improbable_row = _compute_improbable_row(model, edit, mean_state)
            return {name: common | {"start": input_rows}, "output": {"start": improbable_row.expand_as(input_rows)}}
        if name == "input" and not has_tied_embeddings(model):
            initial_values[name] = common | {"start": input_rows}
            continue
        if name == "input":
            output_weights = variances / (variances + 3 * mean_variance)
            output_rows = input_rows + ((output_rows - input_rows) @ directions * output_weights) @ directions.T
        initial_values[name] = common | {
            "start": output_rows + (1 + log_probs / 2)[:, None] * logit_bias_direction,
            "lift": logit_bias_direction,
            "directions": directions,
            "damping": 1 - (2 * variances[0] / (variances + variances[0])).sqrt(),
        }
    return initial_values
