"""DeepSpeed's ZeRO as the trainer's backend."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch import Tensor, nn

from vocab_ray.errors import VocabRayError
from vocab_ray.train.loss import Loss
from vocab_ray.train.model import AdaptedModel
from vocab_ray.train.packing import Batch
from vocab_ray.train.parallelize import MAX_GRADIENT_NORM

_WEIGHTS_ONLY_VARIABLE = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
# By default, ZeRO-3 keeps up to a billion gathered parameters, which is all of a small model.
_MAX_LIVE_PARAMETERS = {"cpu": 2**24, "cuda": 2**29}


def _import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    import deepspeed

    if device.type == "cpu":
        # DeepSpeed's shared-memory collective takes 30 s to compile, and gloo gives the same result.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def shard_parameters(parameters: Sequence[nn.Parameter], device: torch.device, dtype: torch.dtype) -> None:
    """Keep only this worker's part of each of `parameters`, as ZeRO-3 stores them."""
    _import_deepspeed(device).zero.Init(module=nn.ParameterList(parameters), dtype=dtype)


class ZeroBackend:
    def __init__(
        self, model: AdaptedModel, optimizer: torch.optim.Optimizer, stage: int, micro_batch_count: int
    ) -> None:
        weight, deepspeed = model.head.weight, _import_deepspeed(model.device)
        live_count = _MAX_LIVE_PARAMETERS[model.device.type]
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": micro_batch_count,
            "gradient_clipping": MAX_GRADIENT_NORM,
            "bf16": {"enabled": weight.dtype == torch.bfloat16},
            "zero_optimization": {
                "stage": stage,
                "reduce_bucket_size": 2**22,
                "overlap_comm": model.device.type == "cuda",
                "stage3_max_live_parameters": live_count,
                "stage3_max_reuse_distance": live_count,
                "stage3_prefetch_bucket_size": live_count // 2,
            },
            "zero_allow_untested_optimizer": True,
        }
        self._parameters = list(model.get_trainable_parameters().values())
        for parameter in self._parameters:  # the engine casts them only if no parameter is sharded yet
            parameter.data = parameter.data.to(weight.dtype)
        self._engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        self._gather = deepspeed.zero.GatheredParameters

    def step(self, compute_loss: Loss, batches: Sequence[Batch], target_count: float) -> Tensor:
        losses = []
        for batch in batches:
            # DeepSpeed averages over the batches.
            loss = self._engine(batch, compute_loss) * (len(batches) / target_count)
            self._engine.backward(loss)
            self._engine.step()
            losses.append(loss.detach())
        return torch.stack(losses).mean()

    def gather_parameters(self) -> AbstractContextManager[object]:
        return self._gather(self._parameters)

    def save(self, directory: Path) -> None:
        self._engine.save_checkpoint(str(directory), tag="zero", save_latest=False, exclude_frozen_parameters=True)

    def load(self, directory: Path) -> None:
        with _restrict_unpickling():
            self._engine.load_checkpoint(str(directory), tag="zero", load_module_strict=False)


@contextmanager
def _restrict_unpickling() -> Iterator[None]:
    """Limit `torch.load` to tensors and DeepSpeed's data classes. DeepSpeed itself would run any code in a pickle."""
    from deepspeed.runtime.fp16.loss_scaler import LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    os.environ[_WEIGHTS_ONLY_VARIABLE] = "1"
    try:
        with torch.serialization.safe_globals([LossScaler, ZeroStageEnum, fragment_address]):
            yield
    except UnpicklingError as error:
        raise VocabRayError("The ZeRO checkpoint holds objects other than tensors, so it was not loaded.") from error
    finally:
        del os.environ[_WEIGHTS_ONLY_VARIABLE]
