"""torch's process group on one machine, without opening a port to the network.

Ray Train's usual rendezvous is a TCP store, which listens on every interface and asks the DNS server for names.
"""

import os
import uuid
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import ray.train
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig

# Workers wait for each other while one stores a checkpoint, which can be tens of gigabytes.
PROCESS_GROUP_TIMEOUT_SECONDS = 3600


class _NoRendezvous(Backend):
    share_cuda_visible_devices = True


class SingleNodeTorchConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _NoRendezvous


def build_torch_config(*, is_single_node: bool) -> TorchConfig:
    return SingleNodeTorchConfig() if is_single_node else TorchConfig(timeout_s=PROCESS_GROUP_TIMEOUT_SECONDS)


def run_in_process_group(function: Callable[[], None], directory: Path, use_gpu: bool) -> None:
    context = ray.train.get_context()
    rank, world_size = context.get_world_rank(), context.get_world_size()
    # DeepSpeed reads these.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(context.get_local_rank()), WORLD_SIZE=str(world_size))
    rendezvous_file = directory / broadcast_from_rank_zero(
        uuid.uuid4().hex
    )  # a restart must not find the previous file
    dist.init_process_group(
        "nccl" if use_gpu else "gloo",
        store=dist.FileStore(str(rendezvous_file), world_size),
        rank=rank,
        world_size=world_size,
        timeout=timedelta(seconds=PROCESS_GROUP_TIMEOUT_SECONDS),
    )
    function()
    dist.destroy_process_group()
