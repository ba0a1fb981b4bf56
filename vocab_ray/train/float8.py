"""FP8 matrix products with a frozen weight, for GPUs of compute capability 8.9 and later.

The weight is quantized once, where a general FP8 training layer quantizes it in every pass. Scales are per row on both
sides but are applied outside the product: the unscaled kernel is faster, and compilation fuses them into its consumer.
"""

from typing import Any

import torch
from torch import Tensor, nn

_DTYPE = torch.float8_e4m3fn
ALIGNMENT = 16  # the kernel requires both weight dimensions to be multiples of this


def _quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    scales = matrix.abs().amax(-1, keepdim=True).float().clamp(min=1e-30) / torch.finfo(_DTYPE).max
    return (matrix / scales).to(_DTYPE), scales


def _multiply(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T` in float32, for an FP8 `weight`."""
    quantized, scales = _quantize_rows(inputs)
    one = scales.new_ones(())
    return torch._scaled_mm(quantized, weight.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True) * scales


class _Float8Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, transposed: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(transposed, scales)
        return (_multiply(inputs, weight) * scales).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        transposed, scales = ctx.saved_tensors
        return _multiply(grad * scales, transposed).to(grad.dtype), None, None, None


class Float8Linear(nn.Module):
    """A frozen linear layer without bias. It stores both layouts, since the kernel accepts only one per operand."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        # Plain attributes: DeepSpeed casts buffers to the training dtype.
        self._weight, scales = _quantize_rows(weight)
        self._transposed, self._scales = self._weight.T.contiguous(), scales.flatten()

    def forward(self, inputs: Tensor) -> Tensor:
        return _Float8Product.apply(inputs, self._weight, self._transposed, self._scales)
