"""Which stored tensors transformers loads into each parameter. Checkpoints rename, fuse and deduplicate them."""

import math
from collections import defaultdict
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from vocab_ray.errors import translate_errors
from vocab_ray.model.loading import get_model_class, load_config
from vocab_ray.model.shards import read_tensor_headers
from vocab_ray.storage.model_files import ModelFiles


class CheckpointLayout:
    """A model on the meta device, with each tensor's name in the model and its key in the shards."""

    def __init__(self, files: ModelFiles) -> None:
        self.config, self.tensors = load_config(files.directory, files.name), read_tensor_headers(files)
        with translate_errors(f"The configuration of {files.name} gives no model"), torch.device("meta"):
            self.model = get_model_class(self.config).from_config(deepcopy(self.config))
        self.state: dict[str, Tensor] = self.model.state_dict(keep_vars=True)
        self._names: defaultdict[int, list[str]] = defaultdict(list)
        for name, tensor in self.state.items():
            self._names[id(tensor)].append(name)
        transforms = get_model_conversion_mapping(self.model)
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._converter_by_pattern = {p: converter for converter in self._converters for p in converter.source_patterns}
        self._renamed = {key: self._rename_key(key) for key in sorted(self.tensors, key=dot_natural_key)}
        self.keys_by_name: defaultdict[str, list[str]] = defaultdict(list)
        for key, (name, pattern) in self._renamed.items():
            targets = self._converter_by_pattern[pattern].target_patterns if pattern else [name]
            for target in targets:
                self.keys_by_name[name.replace(targets[0], target)].append(key)
        self.model._weight_conversions = [transform for transform in transforms if transform.was_used()]

    def _rename_key(self, key: str) -> tuple[str, str | None]:
        """Return the first name that `key` loads into, and the pattern of its converter, as `from_pretrained` does."""
        prefix = self.model.base_model_prefix
        name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self.state)
        return (key, None) if name not in self.state and key in self.state else (name, pattern)

    def get_names(self, tensor: Tensor) -> list[str]:
        return self._names[id(tensor)]

    def get_keys(self, tensor: Tensor) -> list[str]:
        return [key for name in self.get_names(tensor) for key in self.keys_by_name.get(name, [])]

    def is_loaded(self, key: str) -> bool:
        return self._renamed[key][0] in self.state

    def is_converted(self, key: str) -> bool:
        return self._renamed[key][1] is not None

    def build_key(self, name: str) -> str:
        """Return a key in the checkpoint's own naming scheme for the tensor `name`, which it does not store."""
        key = next(iter(revert_weight_conversion(self.model, {name: self.state[name]})))
        return key if self._rename_key(key) == (name, None) else name

    def trace_elements(self, key: str, name: str) -> Tensor:
        """Return, for each element of the tensor `name`, its flat index in the converted `key`, or -1 if not in it.

        A converter only moves elements, so converting their indices shows where each goes.
        """
        first_name, pattern = self._renamed[key]
        converter: Any = deepcopy(self._converter_by_pattern[str(pattern)])
        for source_key in self.keys_by_name[name]:
            shape = self.tensors[source_key].shape
            indices = torch.arange(math.prod(shape)).view(shape) if source_key == key else torch.full(shape, -1)
            converter.add_tensor(first_name, source_key, self._renamed[source_key][1], indices)
        traced = converter.convert(first_name, model=self.model, config=self.model.config)[name]
        return traced[0] if isinstance(traced, list) else traced
