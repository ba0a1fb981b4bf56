"""Frozen weights stored in 4 bits, as NF4 (Dettmers et al., 2023), and dequantized for each product."""

import torch
from torch import Tensor, nn


class FourBitLinear(nn.Module):
    """A frozen linear layer without bias."""

    def __init__(self, weight: Tensor) -> None:
        from bitsandbytes import matmul_4bit
        from bitsandbytes.functional import quantize_4bit

        super().__init__()
        self._multiply = matmul_4bit
        self._packed, self._state = quantize_4bit(weight, quant_type="nf4")

    def forward(self, inputs: Tensor) -> Tensor:
        result: torch.Tensor = self._multiply(inputs, self._packed.t(), self._state)
        return result
