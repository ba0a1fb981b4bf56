"""Detecting under-trained tokens as in Land and Bartolo, "Fishing for Magikarp" (2024).

An indicator computed from the embedding matrices selects candidates, and prompting confirms them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vocab_ray.errors import find_memory_error
from vocab_ray.model.loading import has_tied_embeddings
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_CANDIDATE_FRACTION = 0.02
# Their threshold is 1%. Our prompts have examples, which make repetition easier, so ours is higher.
_MIN_REPEAT_PROBABILITY = 0.03
_BATCH_SIZE = 128
_FLOAT32_TOLERANCE, _TOLERANCE = 1e-3, 0.1  # of the L1 distance between two next-token distributions
_EXAMPLES = (" river", "ough", " Denver", "_path", " слово", "Quick")
# How many examples to show and a header; then each example is: opening, word, middle, word, closing.
_PROMPTS = (
    (6, "Echo test.\n", "Sent:", " | Received:", "\n"),
    (6, "Each line repeats its word exactly.\n", "", " =>", "\n"),
    (1, "A typist checks every entry twice.\n", "Entry:", "\nSame entry:", "\n\n"),
)


class UndertrainedTokenDetector:
    def __init__(self, model: Any, tokenizer: ModelTokenizer) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._size = len(tokenizer.tokens)
        self._can_share_prefix: bool | None = None

    def find_candidates(self, unused: Sequence[int]) -> list[int]:
        if not has_tied_embeddings(self._model):
            return self.find_low_norm_ids()  # weight decay shrinks an input row that gets no gradient
        if not unused:
            return []
        # Rows that are never the right answer are all pushed the same way.
        rows = self._model.get_output_embeddings().weight
        centroid = rows[list(unused)].float().mean(0)
        return self._select_lowest(
            torch.cat([-torch.cosine_similarity(part.float(), centroid) for part in rows.split(8192)])
        )

    def find_low_norm_ids(self) -> list[int]:
        return self._select_lowest(
            torch.linalg.vector_norm(self._model.get_input_embeddings().weight, dim=1, dtype=torch.float32)
        )

    def _select_lowest(self, indicator: Tensor) -> list[int]:
        return indicator[: self._size].argsort(stable=True)[: int(self._size * _CANDIDATE_FRACTION)].tolist()

    def confirm_candidates(self, candidates: Sequence[int]) -> list[int]:
        if not candidates:
            return []
        # If the model cannot repeat ordinary tokens either, failing says nothing.
        ordinary = list(range(self._size // 20, self._size // 4, max(self._size // 160, 1)))
        return self._find_unrepeated(candidates) if len(self._find_unrepeated(ordinary)) < len(ordinary) / 4 else []

    def _find_unrepeated(self, ids: Sequence[int]) -> list[int]:
        remaining = list(ids)
        for prompt in _PROMPTS:
            remaining = [
                i
                for i, p in zip(remaining, self._compute_repeat_probabilities(remaining, *prompt), strict=True)
                if p < _MIN_REPEAT_PROBABILITY
            ]
        return remaining

    @torch.no_grad()
    def _compute_repeat_probabilities(
        self, ids: list[int], example_count: int, header: str, opening: str, middle: str, closing: str
    ) -> list[float]:
        """Return the probability of each token where the prompt asks the model to repeat it."""
        tokenizer = self._tokenizer
        example_parts = [part for word in _EXAMPLES[:example_count] for part in (opening, word, middle, word, closing)]
        prefix = tokenizer.start_ids + tokenizer.encode_fragments([header, *example_parts, opening])[0].tolist()
        between = tokenizer.encode_fragments([middle])[0].tolist()
        questions = torch.tensor([[token_id, *between] for token_id in ids], device=self._model.device)
        if self._can_share_prefix is None:
            self._can_share_prefix = self._probe_prefix_sharing(prefix, between)
        compute_logits = self._compute_shared_logits if self._can_share_prefix else self._compute_separate_logits
        probabilities: list[float] = []
        for batch in questions.split(_BATCH_SIZE) if ids else ():
            probabilities += compute_logits(prefix, batch).float().softmax(-1).gather(1, batch[:, :1])[:, 0].tolist()
        return probabilities

    def _probe_prefix_sharing(self, prefix: list[int], between: list[int]) -> bool:
        """Return whether the model follows a custom attention mask. Recurrent layers, for example, do not."""
        questions = torch.tensor([[self._size // n, *between] for n in (3, 4, 5)], device=self._model.device)
        try:
            actual = self._compute_shared_logits(prefix, questions)[-1:]
        except Exception as error:  # an architecture rejects the mask in its own way
            if find_memory_error(error):
                raise
            return False
        expected = self._compute_separate_logits(prefix, questions[-1:])
        distance = (actual.float().softmax(-1) - expected.float().softmax(-1)).abs().sum()
        return bool(distance < (_FLOAT32_TOLERANCE if expected.dtype == torch.float32 else _TOLERANCE))

    def _compute_separate_logits(self, prefix: list[int], questions: Tensor) -> Tensor:
        inputs = torch.cat([questions.new_tensor(prefix).expand(len(questions), -1), questions], dim=1)
        return self._model(inputs, logits_to_keep=1, use_cache=False).logits[:, -1]

    def _compute_shared_logits(self, prefix: list[int], questions: Tensor) -> Tensor:
        """Run one sequence of the prefix and every question, in which a question sees only the prefix and itself."""
        inputs, size = torch.cat([questions.new_tensor(prefix), questions.flatten()]), questions.shape[1]
        offsets = torch.arange(len(inputs), device=inputs.device) - len(prefix)
        question = torch.where(offsets < 0, -1, offsets // size)
        positions = torch.where(offsets < 0, offsets, offsets % size) + len(prefix)
        visible = ((question[:, None] == question) | (question < 0)).tril()
        mask = torch.where(visible, 0, -torch.inf).to(self._model.dtype)[None, None]
        ends = torch.arange(len(prefix) + size - 1, len(inputs), size, device=inputs.device)
        arguments = {"attention_mask": mask, "position_ids": positions[None], "logits_to_keep": ends}
        logits = self._model(inputs[None], **arguments, use_cache=False).logits[0]
        return logits[ends] if len(logits) > len(ends) else logits  # older architectures ignore logits_to_keep
