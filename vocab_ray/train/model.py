"""A frozen model with LoRA and a few trainable embedding rows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vocab_ray.model.placement import list_blocks
from vocab_ray.train.decoder import Decoder
from vocab_ray.train.encoder_decoder import EncoderDecoder
from vocab_ray.train.interception import substitute_rows
from vocab_ray.train.lm_head import ChunkLoss, LogitTransform, PartiallyTrainableLMHead
from vocab_ray.train.lora import LoraLinear, find_adaptable_layers
from vocab_ray.train.loss import Loss
from vocab_ray.train.packing import Batch
from vocab_ray.train.probes import ArchitectureTraits, probe_architecture

_SCORING_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}


def _get_backbone(model: Any) -> Any:
    return EncoderDecoder(model) if model.config.is_encoder_decoder else model.base_model


def _get_output_rows(rows: Mapping[str, Tensor]) -> Tensor | None:
    return rows.get("output", rows.get("input"))


class AdaptedModel(nn.Module):
    """Wraps and modifies `model`. Without rows or adapters, it only scores text.

    Methods take `rows`, the result of `compute_rows`, so that the micro-batches of a step can share one computation.
    """

    token_to_row_index: Tensor
    _model: Any

    def __init__(
        self,
        model: Any,
        row_ids: Sequence[int] = (),
        rows: Mapping[str, nn.Module] | None = None,
        *,
        device: torch.device | None = None,
    ) -> None:
        """`rows` computes the values of `row_ids` in the "input" matrix and, if untied, in the "output" matrix.

        With `device`, the caller has yet to move the weights there, and then to call `set_traits`.
        """
        super().__init__()
        model.requires_grad_(False).eval()  # no dropout: a resumed run must repeat the loss
        embedding = model.get_input_embeddings()
        self.device = device or embedding.weight.device
        self.decoder = None if model.config.is_encoder_decoder else Decoder(model, self.device)
        self.body, self.rows = _get_backbone(model), nn.ModuleDict(rows).to(self.device)
        self.uses_varlen_attention = False
        ids = torch.tensor(list(row_ids), dtype=torch.long)
        self.head = PartiallyTrainableLMHead(model.get_output_embeddings(), ids.to(self.device))
        token_to_row_index = torch.full((len(embedding.weight),), -1).index_copy_(0, ids, torch.arange(len(ids)))
        self.register_buffer("token_to_row_index", token_to_row_index.to(self.device), persistent=False)
        vars(self)["_model"] = model  # not a submodule, so that checkpoints name parameters by `body`
        if device is None:
            self.set_traits(probe_architecture(model))

    def set_traits(self, traits: ArchitectureTraits) -> None:
        self.head.transform = LogitTransform(traits.logit_scale, traits.logit_cap)
        if self.decoder:
            self.decoder.set_packing(traits.is_packed)

    @property
    def is_packed(self) -> bool:
        return self.decoder is not None and self.decoder.is_packed

    def add_adapters(self, rank: int, scale: float) -> Self:
        for name, layer in find_adaptable_layers(self._model).items():
            self.body.set_submodule(name, LoraLinear(layer, rank, scale, self.device))
        self._model.get_output_embeddings().weight = self.head.weight  # frees the original of a padded copy
        return self

    def get_adapters(self) -> list[LoraLinear]:
        return [module for module in self.modules() if isinstance(module, LoraLinear)]

    @contextmanager
    def disable_adapters(self) -> Iterator[None]:
        """Run without LoRA and without gradients. With empty `rows`, the results are then the base model's."""
        adapters = self.get_adapters()
        try:
            for adapter in adapters:
                adapter.is_enabled = False
            with torch.no_grad():
                yield
        finally:
            for adapter in adapters:
                adapter.is_enabled = True

    def copy_to_device(self, values: Tensor) -> Tensor:
        return values.to(self.device, non_blocking=True)  # a blocking copy waits for every queued kernel

    def compute_rows(self) -> dict[str, Tensor]:
        """Return the current values of the trainable rows, by matrix name."""
        return {name: module() for name, module in self.rows.items()}

    def compute_hidden_states(
        self, batch: Batch, rows: Mapping[str, Tensor] | None = None, *, is_scoring: bool = False
    ) -> Tensor:
        """Return the final hidden state before each scored token. Scoring takes no fast path."""
        with substitute_rows(self._get_input_layer(), self.token_to_row_index, (rows or {}).get("input")):
            if self.decoder is None:
                return self.body(batch, self.device)
            hidden = self.decoder(batch, use_varlen_attention=self.uses_varlen_attention and not is_scoring)
        return hidden.index_select(0, self.copy_to_device(batch.scored_indices)).to(self.head.weight.dtype)

    def _get_input_layer(self) -> nn.Module:
        return (self.decoder.model if self.decoder else self.body).get_input_embeddings()

    def sum_chunk_losses(self, hidden: Tensor, rows: Mapping[str, Tensor], compute_chunk: ChunkLoss) -> Tensor:
        return self.head(hidden, _get_output_rows(rows), compute_chunk)

    def forward(self, batch: Batch, loss: Loss | None = None, rows: Mapping[str, Tensor] | None = None) -> Tensor:
        """Return the value of `loss` on `batch`, or without `loss` the nats of each scored token."""
        rows = self.compute_rows() if rows is None else rows
        if loss:
            return loss(self, batch, rows)
        targets = self.copy_to_device(batch.targets[batch.scored_indices])
        return self.head(self.compute_hidden_states(batch, rows, is_scoring=True), _get_output_rows(rows), targets)

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")
    def compute_token_nll(self, documents: Sequence[Sequence[int]], prompt_lengths: Sequence[int]) -> list[Tensor]:
        """Return, for each document, the negative log-likelihood of each scored token."""
        nats: list[Tensor] = []
        batch_size = self.get_scoring_batch_size(documents)
        for start in range(0, len(documents), batch_size):
            batch = Batch.from_documents(
                documents[start : start + batch_size], prompt_lengths[start : start + batch_size]
            )
            nats += self(batch).cpu().split(batch.scored_lengths)
        return nats

    def get_scoring_batch_size(self, documents: Sequence[Sequence[int]]) -> int:
        return max(_SCORING_BATCH_TOKENS[self.device.type] // max(map(len, documents)), 1)

    def get_blocks(self) -> list[nn.Module]:
        return list(list_blocks(self).values())

    def enable_gradient_checkpointing(self) -> None:
        # transformers' own switch works only in training mode, which would turn dropout on.
        for block in self.get_blocks():
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    @torch.no_grad()
    def export_state_dict(self) -> dict[str, Tensor]:
        """Return the adapters and the computed rows, for `export_model`."""
        adapters = {
            name: value.to("cpu", copy=True) for name, value in self.body.named_parameters() if value.requires_grad
        }
        # `forward` itself, because a call would let ZeRO-3 release the gathered parameters.
        return adapters | {name: module.forward().to("cpu", copy=True) for name, module in self.rows.items()}
