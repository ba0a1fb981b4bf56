"""The parameterization of the trainable embedding rows. The export stores only the resulting rows."""

import torch
from torch import Tensor, nn

_MAX_FEATURE_COUNT = 2048
# Learning rates relative to that of a single row. A shared parameter updates every row at each step.
LR_MULTIPLIERS = {"own": 1.0, "shared": 0.002, "offsets": 0.5, "blend": 0.2, "scores": 0.6}


class DenseEmbeddings(nn.Module):
    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self.plain = nn.Parameter(start.float().clone(), requires_grad=len(start) > 0)

    def forward(self) -> Tensor:
        return self.plain.view_as(self.plain)


class FrozenEmbeddings(nn.Module):
    start: Tensor

    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self.register_buffer("start", start, persistent=False)

    def forward(self) -> Tensor:
        return self.start


class ReparameterizedEmbeddings(nn.Module):
    """Rows as an initial value plus a per-token delta and a delta from parameters that all rows share.

    A short run contains each token too few times to learn its row alone. Checkpoints store these names:
    `start` is the initial rows; `parts` each token's first, last and mean base piece; `size` the scale of a typical
    weight; `shares` the log-probability that the first piece continues as the token; `lift` the direction that raises
    a logit by 1; `directions` the principal components of the hidden states; and `damping` a factor for each of them.
    `own` is the per-token delta, `shared` and `offsets` map `features` and `levels` to a delta, `blend` weights
    `parts`, and `scores` is a per-token logit bias.
    """

    start: Tensor
    parts: Tensor
    features: Tensor
    levels: Tensor
    lift: Tensor | None
    directions: Tensor | None
    damping: Tensor

    def __init__(
        self,
        start: Tensor,
        parts: Tensor,
        size: Tensor,
        shares: Tensor,
        lift: Tensor | None = None,
        directions: Tensor | None = None,
        damping: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.size = float(size)
        features = parts.transpose(0, 1).flatten(1)
        features = features[:, :: features.shape[1] // _MAX_FEATURE_COUNT + 1] / size
        levels = torch.stack([torch.ones_like(shares), shares - shares.mean()], dim=1)
        buffers = {"start": start, "parts": parts, "features": features, "levels": levels}
        for name, value in (buffers | {"lift": lift, "directions": directions, "damping": damping}).items():
            self.register_buffer(name, value, persistent=False)
        self.own = nn.Parameter(torch.zeros_like(start))
        self.shared = nn.Parameter(torch.zeros(features.shape[1], start.shape[1]))
        self.offsets = nn.Parameter(torch.zeros(2, start.shape[1]))
        self.blend = nn.Parameter(torch.zeros(len(parts), 1, 1))
        self.scores = None if lift is None else nn.Parameter(torch.zeros(len(start), 1))

    def forward(self) -> Tensor:
        delta = self.own.float() + self.features @ self.shared.float() + self.levels @ self.offsets.float()
        if self.directions is not None:
            # Logits are most sensitive along the principal components, so updates along them are damped.
            delta = delta - (delta @ self.directions * self.damping) @ self.directions.T
        rows = self.start + self.size * delta + (self.blend * self.parts).sum(0)
        return rows if self.scores is None or self.lift is None else rows + self.scores * self.lift
