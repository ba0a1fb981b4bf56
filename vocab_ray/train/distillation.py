"""Distillation from the base model: the same weights with the adapters disabled, reading the base pieces.

Every new token ends at a base token boundary, so each student position has a teacher position that has read the same
text. The losses follow Minixhofer et al. (2025) and Dobler et al. (2025) in matching outputs and hidden states there.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from vocab_ray.train.lm_head import differentiate_chunk_loss
from vocab_ray.train.model import AdaptedModel
from vocab_ray.train.packing import IGNORE_INDEX, Batch
from vocab_ray.vocabulary.edit import VocabularyEdit

_HIDDEN_STATE_WEIGHT = 3.0
_ANSWER_WEIGHT = 3.0
_MIN_PROBABILITY = 1e-30


def build_teacher_batch(batch: Batch, edit: VocabularyEdit) -> Batch:
    """Expand `batch` into base pieces, and score the last piece of each token that `batch` scores."""
    pieces = [edit.expand_ids([token_id]) for token_id in batch.ids.tolist()]
    piece_counts = torch.tensor(list(map(len, pieces)))
    ids = torch.tensor([piece for token_pieces in pieces for piece in token_pieces])
    targets = torch.full_like(ids, IGNORE_INDEX).index_copy_(0, piece_counts.cumsum(0) - 1, batch.targets)
    return Batch(ids, targets, [int(counts.sum()) for counts in piece_counts.split(batch.lengths)])


def compute_hidden_variances(hidden: Tensor) -> Tensor:
    """Return the variance of each dimension of unit-length hidden states. A few dimensions are far larger than most."""
    return nn.functional.normalize(hidden.float(), dim=-1).var(0, correction=0) + 1e-3 / hidden.shape[1]


def _compute_hidden_state_loss(student: Tensor, teacher: Tensor, variances: Tensor) -> Tensor:
    student, teacher = (nn.functional.normalize(states.float(), dim=-1) for states in (student, teacher))
    return ((student - teacher).square() / variances).mean(-1).sum()


def _replace_quoted_distributions(teacher: Tensor, targets: Tensor, is_quotation: Tensor) -> None:
    """Make the distribution one-hot where the text is a quotation: the teacher's own misquotations are no target."""
    teacher.masked_fill_(is_quotation, 0).scatter_add_(1, targets, is_quotation.float())


class ReadingLoss:
    """Trains a model that reads new tokens and generates base tokens: KL divergence on answers, and hidden states."""

    def __init__(self, edit: VocabularyEdit, hidden_variances: Tensor) -> None:
        self._edit, self._hidden_variances = edit, hidden_variances

    def __call__(self, model: AdaptedModel, batch: Batch, rows: Mapping[str, Tensor]) -> Tensor:
        with model.disable_adapters():
            teacher_hidden = model.compute_hidden_states(build_teacher_batch(batch, self._edit))
        hidden = model.compute_hidden_states(batch, rows)
        output_loss = self._compute_output_loss(model, batch, rows, hidden, teacher_hidden)
        hidden_loss = _compute_hidden_state_loss(hidden, teacher_hidden, model.copy_to_device(self._hidden_variances))
        return output_loss + _HIDDEN_STATE_WEIGHT * hidden_loss

    def _compute_output_loss(
        self, model: AdaptedModel, batch: Batch, rows: Mapping[str, Tensor], hidden: Tensor, teacher_hidden: Tensor
    ) -> Tensor:
        # Nothing is generated inside a prompt, so its logits are not computed.
        indices = model.copy_to_device(batch.is_answer[batch.scored_indices].nonzero()[:, 0])
        per_token = (batch.targets[batch.is_answer], batch.is_quotation[batch.is_answer])
        targets, is_quotation = (model.copy_to_device(values)[:, None] for values in per_token)
        teacher_hidden = teacher_hidden[indices]

        def compute_chunk(logits: Tensor, tokens: slice) -> tuple[Tensor, Tensor]:
            teacher, student = model.head.compute_base_probabilities(teacher_hidden[tokens]), logits.float().softmax(-1)
            _replace_quoted_distributions(teacher, targets[tokens], is_quotation[tokens])
            loss = torch.xlogy(teacher, teacher / student.clamp(min=_MIN_PROBABILITY)).sum()
            return loss, student.sub_(teacher).to(logits.dtype)

        return _ANSWER_WEIGHT * model.sum_chunk_losses(hidden.index_select(0, indices), rows, compute_chunk)


class WritingLoss(ReadingLoss):
    """Also trains the model to generate new tokens. The teacher gives the distribution of the next token's first
    piece, and the text gives the choice among the tokens that start with that piece."""

    def __init__(self, edit: VocabularyEdit, hidden_variances: Tensor) -> None:
        super().__init__(edit, hidden_variances)
        ids_by_pieces = {row.pieces: row.id for row in edit.rows}
        self._new_ids = torch.tensor(edit.ids)
        self._first_pieces = torch.arange(edit.total_rows)
        self._first_pieces[self._new_ids] = torch.tensor([row.pieces[0] for row in edit.rows])
        self._last_pieces = torch.tensor([row.pieces[-1] for row in edit.rows])
        # The token that each new token extends by its last piece, or -1 if there is none.
        prefixes = (row.pieces[:-1] for row in edit.rows)
        self._prefix_ids = torch.tensor([p[0] if len(p) == 1 else ids_by_pieces.get(p, -1) for p in prefixes])

    def _compute_output_loss(
        self, model: AdaptedModel, batch: Batch, rows: Mapping[str, Tensor], hidden: Tensor, teacher_hidden: Tensor
    ) -> Tensor:
        scored = batch.scored_indices
        per_token = (batch.ids[scored], batch.targets[scored], self._first_pieces[batch.targets[scored]])
        inputs, targets, target_pieces = (model.copy_to_device(values)[:, None] for values in per_token)
        is_quotation = model.copy_to_device(batch.is_quotation[scored])[:, None]
        weights = model.copy_to_device(torch.where(batch.is_answer[scored], _ANSWER_WEIGHT, 1))
        per_row = (self._new_ids, self._first_pieces[self._new_ids], self._last_pieces, self._prefix_ids)
        new_ids, first_pieces, last_pieces, prefix_ids = map(model.copy_to_device, per_row)

        def compute_loss(logits: Tensor, tokens: slice) -> Tensor:
            with torch.no_grad():
                teacher = model.head.compute_base_probabilities(teacher_hidden[tokens])
                # The tokenizer would have merged these pieces into the current token, so they cannot follow it.
                extends_input = (inputs[tokens] == prefix_ids).float()
                is_merged = torch.zeros_like(teacher).index_add_(1, last_pieces, extends_input) > 0
                teacher.masked_fill_(is_merged.scatter_(1, target_pieces[tokens], False), 0)
                teacher /= teacher.sum(-1, keepdim=True).clamp(min=_MIN_PROBABILITY)
                _replace_quoted_distributions(teacher, target_pieces[tokens], is_quotation[tokens])
            student = logits.float().softmax(-1)
            by_first_piece = student.index_add(1, first_pieces, student[:, new_ids]).clamp(min=_MIN_PROBABILITY)
            divergence = torch.xlogy(teacher, teacher).sum(-1) - (teacher * by_first_piece.log()).sum(-1)
            choice = student.gather(1, targets[tokens]) / by_first_piece.gather(1, target_pieces[tokens])
            return (divergence - choice[:, 0].clamp(min=_MIN_PROBABILITY).log()) @ weights[tokens].float()

        return model.sum_chunk_losses(hidden, rows, differentiate_chunk_loss(compute_loss))
