"""Where a model's weights live. A load maps them from their files, so they take memory only once they are placed."""

import ctypes
import mmap
import platform
import sys
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

ASSUMED_GPU_BYTES = 80 * 10**9  # where the GPUs are on other nodes
_MIN_EVICTED_BYTES = 2**20
_M_MMAP_THRESHOLD = -3
_WEIGHT_MEMORY_FRACTION = 0.75  # generation and scoring need the rest


def get_device_bytes(device: str) -> int:
    """Return the total memory of one GPU, or of the host."""
    if device == "cpu":
        return psutil.virtual_memory().total
    return torch.cuda.get_device_properties().total_memory if torch.cuda.is_available() else ASSUMED_GPU_BYTES


def count_required_gpus(weight_bytes: int) -> int:
    """Return a power of two, which tensor parallelism needs, and at most the GPUs of a usual node."""
    count = weight_bytes / (_WEIGHT_MEMORY_FRACTION * get_device_bytes("cuda"))
    return next((size for size in (1, 2, 4) if size >= count), 8)


def list_blocks(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if isinstance(module, GradientCheckpointingLayer)}


def copy_mapped_tensor(tensor: Tensor, device: torch.device | str, dtype: torch.dtype | None = None) -> Tensor:
    """Return an aligned copy on `device`. If `tensor` is mapped from a file, its pages leave this process's memory."""
    copy = tensor.to(device=device, dtype=dtype, copy=True)
    if tensor.nbytes >= _MIN_EVICTED_BYTES and tensor.is_cpu and tensor.is_contiguous() and _is_file_backed(tensor):
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        size = max(tensor.data_ptr() + tensor.nbytes - start, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
    return copy


def release_freed_memory() -> None:
    """Make glibc return each large buffer as it is freed. Gathered weights otherwise fragment its heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _MIN_EVICTED_BYTES)


def _is_file_backed(tensor: Tensor) -> bool:
    """Evicting anonymous memory would erase it."""
    if sys.platform != "linux":
        return False
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        start, end = (int(address, 16) for address in line.partition(b" ")[0].split(b"-"))
        if start <= tensor.data_ptr() < end:
            return line.split()[4] != b"0" and tensor.data_ptr() + tensor.nbytes <= end  # the inode
    return False


def plan_block_devices(model: Any, device: str) -> dict[str, Any] | None:
    """Return a `device_map` that spreads the blocks over the visible GPUs and then disk, or None if `device` has room.

    Everything outside the blocks stays on the first device, where the trainer reads the embedding matrices directly.
    """
    devices: list[Any] = ["cpu"] if device == "cpu" else list(range(torch.cuda.device_count()))
    capacity, blocks = _WEIGHT_MEMORY_FRACTION * get_device_bytes(device), list_blocks(model)
    total_bytes, block_bytes = _count_bytes(model), {name: _count_bytes(block) for name, block in blocks.items()}
    if total_bytes <= capacity or not blocks:
        return None
    prefixes = tuple(f"{name}." for name in blocks)
    others = {name.rpartition(".")[0] or name for name in model.state_dict() if not name.startswith(prefixes)}
    others |= {name for name, module in model.named_modules() if [*module.buffers(recurse=False)]}
    device_map = {name: devices[0] for name in sorted(others) if name and not f"{name}.".startswith(prefixes)}
    capacity, used_bytes = min(capacity, 1.1 * total_bytes / len(devices)), total_bytes - sum(block_bytes.values())
    for name, size in block_bytes.items():
        if devices and used_bytes + size > capacity:
            devices, used_bytes = devices[1:], 0
        device_map[name], used_bytes = devices[0] if devices else "disk", used_bytes + size
    return device_map


def _count_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())
