"""The optimizers and their parameter groups.

Muon (Jordan et al., 2024) updates the adapters: it orthogonalizes the momentum, so that every direction takes an equal
step. `torch.optim.Muon` takes matrices one at a time, and adapters are hundreds of small ones in a few shapes.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from vocab_ray.train.embeddings import LR_MULTIPLIERS
from vocab_ray.train.model import AdaptedModel

_MOMENTUM = 0.9
_ADAMW_OPTIONS: dict[str, Any] = {"betas": (0.9, 0.99), "weight_decay": 0, "fused": True}
# The Newton-Schulz polynomial of Jordan et al., and the factor of Liu et al. (2025) that matches AdamW's step size.
_COEFFICIENTS, _ITERATION_COUNT, _ADAMW_RMS_SCALE = (3.4445, -4.775, 2.0315), 5, 0.2


def _orthogonalize(matrices: Tensor) -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    a, b, c = _COEFFICIENTS
    for _ in range(_ITERATION_COUNT):
        gram = matrices @ matrices.mT
        matrices = torch.baddbmm(matrices, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices


def _apply_momentum(gradients: Tensor, state: dict[str, Tensor]) -> Tensor:
    """Update the momentum in `state`, and overwrite `gradients` with Nesterov's direction."""
    if "momentum" not in state:
        state["momentum"] = torch.zeros_like(gradients)
    return gradients.lerp_(state["momentum"].lerp_(gradients, 1 - _MOMENTUM), _MOMENTUM)


def _compute_muon_steps(directions: Tensor, lr: float, working_dtype: torch.dtype) -> Tensor:
    normalized = directions / (directions.norm(dim=(1, 2), keepdim=True) + 1e-12)
    updates = _orthogonalize(normalized.to(working_dtype)).to(directions.dtype).contiguous()
    return updates.mul_(lr * _ADAMW_RMS_SCALE * max(directions.shape[1:]) ** 0.5)


def _group_by_shape(parameters: Sequence[nn.Parameter]) -> list[list[nn.Parameter]]:
    return [[p for p in parameters if p.shape == shape] for shape in dict.fromkeys(p.shape for p in parameters)]


class Muon(torch.optim.Optimizer):
    def __init__(self, parameters: Sequence[nn.Parameter], lr: float, working_dtype: torch.dtype) -> None:
        super().__init__([{"params": group} for group in _group_by_shape(parameters)], {"lr": lr})
        self._working_dtype = working_dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            parameters = group["params"]
            gradients = torch.stack([torch.zeros_like(p) if p.grad is None else p.grad for p in parameters])
            directions = _apply_momentum(gradients, self.state[parameters[0]])
            torch._foreach_sub_(parameters, _compute_muon_steps(directions, group["lr"], self._working_dtype).unbind())


class ShardedMuonAdamW(torch.optim.AdamW):
    """Muon for the groups that have a "stack_shape", and AdamW for the others, on ZeRO's flat shard of each group.

    The momentum stays sharded, and only the direction is gathered. DeepSpeed's own Muon clips the update in place of
    the gradient, so it would not match one worker.
    """

    def __init__(self, groups: list[dict[str, Any]], zero_stage: int, working_dtype: torch.dtype) -> None:
        super().__init__(groups, **_ADAMW_OPTIONS)
        self._zero_stage, self._working_dtype = zero_stage, working_dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for shard in group["params"] if "stack_shape" in group else ():
                if shard.grad is not None:
                    self._update_shard(shard, group["stack_shape"], group["lr"])
        super().step()

    def _update_shard(self, shard: Any, stack_shape: Sequence[int], lr: float) -> None:
        self.state[shard].setdefault("step", torch.zeros(()))  # AdamW requires it of every state that it loads
        direction, shard.grad = _apply_momentum(shard.grad, self.state[shard]), None
        # Stage 3 shards each matrix, and the lower stages shard their concatenation. Both pad at the end.
        unit_count = stack_shape[0] if self._zero_stage == 3 else 1
        gathered = [torch.empty_like(direction) for _ in range(dist.get_world_size())]
        dist.all_gather(gathered, direction)
        units = torch.cat([part.view(unit_count, -1) for part in gathered], dim=1)
        values = units[:, : math.prod(stack_shape) // unit_count]
        values.copy_(_compute_muon_steps(values.reshape(*stack_shape), lr, self._working_dtype).view(unit_count, -1))
        shard -= units.chunk(len(gathered), dim=1)[dist.get_rank()].flatten()


def build_optimizers(
    model: AdaptedModel, name: str, lr: float, row_lr: float, zero_stage: int = 0
) -> list[torch.optim.Optimizer]:
    """Build optimizer `name` at `lr` for the adapters, and AdamW at `row_lr` for the rows. ZeRO gets them as one."""
    adapters = [parameter for parameter in model.body.parameters() if parameter.requires_grad]
    parameters_by_lr = {lr: adapters} if name == "adamw" else {}
    for parameter_name, parameter in model.rows.named_parameters():
        multiplier = LR_MULTIPLIERS.get(parameter_name.rpartition(".")[2])
        parameters_by_lr.setdefault(multiplier * row_lr if multiplier else lr, []).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": parameters, "lr": group_lr} for group_lr, parameters in parameters_by_lr.items()
    ]
    if name == "muon" and zero_stage:
        stacks = _group_by_shape(adapters)
        groups += [{"params": stack, "lr": lr, "stack_shape": (len(stack), *stack[0].shape)} for stack in stacks]
        return [ShardedMuonAdamW(groups, zero_stage, model.head.weight.dtype)]
    optimizers: list[torch.optim.Optimizer] = []
    if groups:
        optimizers.append(torch.optim.AdamW(groups, **_ADAMW_OPTIONS))
    if name == "muon" and adapters:
        optimizers.append(Muon(adapters, lr, model.head.weight.dtype))
    return optimizers
