"""Rewriting safetensors shards one tensor at a time.

`safetensors.torch.save_file` needs a whole shard in memory, and some checkpoints are a single shard.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

import numpy as np
import orjson
import torch
from torch import Tensor

from vocab_ray.errors import VocabRayError, translate_errors
from vocab_ray.storage.files import write_json
from vocab_ray.storage.model_files import WEIGHT_INDEX_FILE, ModelFiles

# The dtypes of the tensors that can be transformed. A tensor of any dtype can be copied.
DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32,
}  # fmt: skip
_LENGTH_BYTES, _COPY_BYTES = 8, 2**24


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    byte_count: int

    def read_values(self) -> Tensor:
        data = np.fromfile(self.path, np.uint8, self.byte_count, offset=self.offset)
        return torch.from_numpy(data).view(DTYPES[self.dtype]).view(self.shape)

    def copy_bytes(self, output: BinaryIO) -> None:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.byte_count, _COPY_BYTES):
                output.write(file.read(min(_COPY_BYTES, self.byte_count - start)))


@dataclass(frozen=True)
class OutputTensor:
    """A tensor with the dtype and shard of `source`, and its values after each of `transforms`."""

    source: StoredTensor
    shape: tuple[int, ...]
    transforms: tuple[Callable[[Tensor], Tensor], ...] = ()

    @property
    def byte_count(self) -> int:
        return self.source.byte_count * math.prod(self.shape) // max(math.prod(self.source.shape), 1)

    def write_bytes(self, output: BinaryIO) -> None:
        if not self.transforms:
            self.source.copy_bytes(output)
            return
        values = self.source.read_values()
        for transform in self.transforms:
            values = transform(values)
        values = values.to(DTYPES[self.source.dtype]).contiguous().view(self.shape)  # raises if the header differs
        output.write(values.view(-1).view(torch.uint8).numpy().data)


def read_tensor_headers(files: ModelFiles) -> dict[str, StoredTensor]:
    """Return each tensor of the checkpoint by its key, without reading its values."""
    tensors = {}
    for path in (files.directory / name for name in files.list_shard_names()):
        with translate_errors(f"The weights in {path} do not load"), path.open("rb") as file:
            file_size, data_offset = path.stat().st_size, _LENGTH_BYTES + int.from_bytes(file.read(8), "little")
            if data_offset > file_size:
                raise ValueError("the safetensors header is invalid")
            header = orjson.loads(file.read(data_offset - _LENGTH_BYTES))
            header.pop("__metadata__", None)
            for key, entry in header.items():
                start, end = entry["data_offsets"]
                if data_offset + end > file_size:
                    raise ValueError("the file is truncated")
                if key in tensors:
                    raise VocabRayError(f"Two safetensors files in {files.directory} contain the key {key}.")
                tensors[key] = StoredTensor(
                    path, entry["dtype"], tuple(entry["shape"]), data_offset + start, end - start
                )
    return tensors


def write_shards(tensors: Mapping[str, OutputTensor], base: ModelFiles, output_directory: Path) -> None:
    """Write `tensors` to shards with the names and tensor order of those in `base`, and update its index."""
    ordered = sorted(tensors.items(), key=lambda item: (item[1].source.path, item[1].source.offset))
    for path, items in groupby(ordered, key=lambda item: item[1].source.path):
        _write_shard(dict(items), output_directory / path.name)
    if base_map := base.read_weight_map():
        indexed_names = set(base_map.values())
        indexed = {key: tensor for key, tensor in tensors.items() if tensor.source.path.name in indexed_names}
        weight_map = {key: indexed[key].source.path.name for key in sorted(indexed)}
        metadata = {"total_size": sum(tensor.byte_count for tensor in indexed.values())}
        write_json(output_directory / WEIGHT_INDEX_FILE, {"metadata": metadata, "weight_map": weight_map})


def _write_shard(tensors: Mapping[str, OutputTensor], path: Path) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, tensor in tensors.items():
        start, end = end, end + tensor.byte_count
        header[key] = {"dtype": tensor.source.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    encoded = orjson.dumps(header)
    encoded += b" " * (-len(encoded) % _LENGTH_BYTES)  # aligns the data
    with path.open("wb") as output:
        output.write(len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded)
        for tensor in tensors.values():
            tensor.write_bytes(output)
