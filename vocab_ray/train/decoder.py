"""A causal model behind the trainer's interface. It runs through its own forward pass, so no family needs code here.

Only the two embedding layers are intercepted: the input layer to substitute the trainable rows, and the output layer to
take its input, since the trainer computes logits in chunks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vocab_ray.model.loading import set_attention
from vocab_ray.train.attention import PACKED_ATTENTION
from vocab_ray.train.interception import replace_forward
from vocab_ray.train.packing import Batch

_MAX_PADDING_RATIO = 1.25


def _group_documents(lengths: Sequence[int], max_padding_ratio: float) -> list[list[int]]:
    """Return groups of document indices, each padded to at most `max_padding_ratio` times its shortest document."""
    groups: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: lengths[index]):
        if not groups or lengths[index] > max_padding_ratio * lengths[groups[-1][0]]:
            groups.append([])
        groups[-1].append(index)
    return groups


class Decoder:
    """Computes the output layer's input for each token of a batch. No document sees another."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.device = model, device
        self.max_padding_ratio = _MAX_PADDING_RATIO
        self.set_packing(False)

    def set_packing(self, is_packed: bool) -> None:
        """Run all documents as one row, which is valid only where a probe shows it, or else each as its own row."""
        self.is_packed = is_packed
        set_attention(self.model, PACKED_ATTENTION if is_packed else None)

    def __call__(self, batch: Batch, *, use_varlen_attention: bool = False) -> Tensor:
        return self._run_packed(batch, use_varlen_attention) if self.is_packed else self._run_padded(batch)

    def _run_packed(self, batch: Batch, use_varlen_attention: bool) -> Tensor:
        cu_seqlens = batch.cu_seqlens
        if use_varlen_attention:
            cu_seqlens = cu_seqlens.to(self.device, non_blocking=True)
            torch._dynamo.maybe_mark_dynamic(cu_seqlens, 0)  # compiled blocks accept any document count
        position_ids = batch.position_ids[None].to(self.device, non_blocking=True)
        return self._run_model(batch.ids[None], position_ids=position_ids, cu_seqlens=cu_seqlens).squeeze(0)

    def _run_padded(self, batch: Batch) -> Tensor:
        """Pad on the right, which a causal model needs no mask for. Each row starts with an empty recurrent state."""
        documents, states = batch.ids.split(batch.lengths), {}
        for indices in _group_documents(batch.lengths, self.max_padding_ratio):
            ids = pad_sequence([documents[index] for index in indices], batch_first=True)
            for index, row in zip(indices, self._run_model(ids).unbind(), strict=True):
                states[index] = row[: batch.lengths[index]]
        return torch.cat([states[index] for index in range(len(documents))])

    def _run_model(self, ids: Tensor, **arguments: Any) -> Tensor:
        output_layer, captured = self.model.get_output_embeddings(), []

        def capture_input(hidden: Tensor) -> Tensor:
            captured.append(hidden)
            return hidden.new_empty(len(hidden), 0, output_layer.out_features)

        with replace_forward(output_layer, capture_input):
            self.model(input_ids=ids.to(self.device, non_blocking=True), use_cache=False, **arguments)
        return captured[0]
