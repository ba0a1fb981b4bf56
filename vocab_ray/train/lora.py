"""LoRA as one fused step per linear layer.

A general adapter library makes three extra passes over each layer's output (cast, scale, add) and keeps them for the
backward pass. Here the low-rank product is accumulated straight into the base product.
"""

import re
from collections import Counter
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from vocab_ray.model.placement import copy_mapped_tensor
from vocab_ray.train.four_bit import FourBitLinear

_ROUTER_NAME = re.compile(r"router|\.gate(\.|$)")


class _LowRankUpdate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        hidden = x @ down.to(x.dtype).T
        ctx.save_for_backward(x, hidden, weight, down, up)
        ctx.scale = scale
        return nn.functional.linear(x, weight, bias).addmm_(hidden, up.to(x.dtype).T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, hidden, weight, down, up = ctx.saved_tensors
        grad_hidden = (grad @ up.to(x.dtype)).mul_(ctx.scale)
        grad_x = (grad @ weight).addmm_(grad_hidden, down.to(x.dtype)) if ctx.needs_input_grad[0] else None
        return (
            grad_x,
            None,
            None,
            (grad_hidden.T @ x).to(down.dtype),
            (grad.T @ hidden).to(up.dtype).mul_(ctx.scale),
            None,
        )


class LoraLinear(nn.Module):
    def __init__(self, layer: nn.Module, rank: int, scale: float, device: torch.device | str = "cpu") -> None:
        super().__init__()
        weight = _get_linear_weight(layer)
        self.weight: Tensor = nn.Parameter(weight.contiguous(), requires_grad=False)
        self.bias: Any = layer.bias
        self.scale = scale
        out_features, in_features = weight.shape
        self.in_features, self.out_features = in_features, out_features
        down = torch.empty(rank, in_features).uniform_(-(in_features**-0.5), in_features**-0.5)
        self.down, self.up = nn.Parameter(down.to(device)), nn.Parameter(torch.zeros(out_features, rank, device=device))
        self.is_enabled = True
        self.float8: nn.Module | None = None  # replaces the product with `weight` in the student's training steps
        self.four_bit: nn.Module | None = None  # replaces it in the teacher's too

    def quantize_weight(self, device: torch.device) -> None:
        """Train with a 4-bit copy. `weight` stays mapped from its file, and scoring reads it from there."""
        weight = self.weight.data
        del self.weight
        self.weight, self.four_bit = weight, FourBitLinear(copy_mapped_tensor(weight, device))

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_enabled and self.four_bit is None:
            return nn.functional.linear(x, self.weight, self.bias)
        tokens, is_scoring = x.flatten(0, -2), self.is_enabled and not torch.is_grad_enabled()
        if (quantized := self.four_bit or self.float8) is None or is_scoring:
            weight = self.weight if self.four_bit is None else copy_mapped_tensor(self.weight, x.device)
            y = _LowRankUpdate.apply(tokens, weight, self.bias, self.down, self.up, self.scale)
        else:
            y = quantized(tokens) if self.bias is None else quantized(tokens) + self.bias
            if self.is_enabled:
                y = y + tokens @ self.down.to(x.dtype).T @ (self.scale * self.up).to(x.dtype).T
        return y.unflatten(0, x.shape[:-1])


def _get_linear_weight(layer: Any) -> Tensor:
    """Return the weight in `nn.Linear`'s layout. GPT-2 stores it transposed."""
    return layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data


def _is_adaptable(name: str, layer: nn.Module) -> bool:
    """Exclude routers, whose choice of experts has no gradient, and layers that do more than their linear map."""
    if _ROUTER_NAME.search(name) or not isinstance(layer, nn.Linear | Conv1D):
        return False
    if isinstance(layer, Conv1D) or type(layer).forward is nn.Linear.forward:
        return True
    inputs = torch.linspace(-1, 1, layer.in_features).to(layer.weight)[None]
    try:
        return torch.allclose(layer(inputs), nn.functional.linear(inputs, layer.weight, layer.bias), atol=1e-3)
    except (TypeError, RuntimeError, IndexError):  # it has other arguments, results or shapes
        return False


def find_adaptable_layers(model: Any) -> dict[str, nn.Module]:
    """Return the layers that get adapters, by name in `model.base_model`. None is in a vision or audio tower."""
    text_layers = set((model if model.config.is_encoder_decoder else model.get_decoder()).modules())
    # A merged update would change every layer that shares the weight.
    use_counts = Counter(weight for layer in model.modules() for weight in layer.parameters(recurse=False))
    return {
        name: layer
        for name, layer in model.base_model.named_modules()
        if layer in text_layers
        and layer is not model.get_output_embeddings()
        and _is_adaptable(name, layer)
        and use_counts[cast(nn.Parameter, layer.weight)] == 1
    }
