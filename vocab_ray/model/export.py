"""Exporting a trained model by rewriting its base's checkpoint, one tensor at a time.

No model is loaded, so every tensor keeps its key, dtype and shard, including those that transformers would drop.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from vocab_ray.errors import VocabRayError
from vocab_ray.model.checkpoint import CheckpointLayout
from vocab_ray.model.export_config import build_export_config, format_export_config, is_exported_as_llama
from vocab_ray.model.resizing import TokenTable, build_resized_model, find_token_tables
from vocab_ray.model.shards import DTYPES, OutputTensor, StoredTensor, write_shards
from vocab_ray.storage.base_files import copy_base_files, list_companion_files
from vocab_ray.storage.files import write_text
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.vocabulary.edit import VocabularyEdit

_TOKEN_TABLE_KEY = re.compile(r"embed|head|vocab|wte")


def validate_exportable(base: ModelFiles, edit: VocabularyEdit, layer_names: Sequence[str] = ()) -> None:
    """Raise unless `export_model` can apply `edit` and adapters on `layer_names`. Reads only the shards' headers."""
    _ExportPlan(base, edit, layer_names)


@torch.no_grad()
def export_model(
    base: ModelFiles,
    edit: VocabularyEdit,
    trained: Mapping[str, Tensor],
    row_ids: Sequence[int],
    lora_scale: float,
    output_directory: Path,
) -> None:
    """Write everything but the tokenizer.

    `trained` has `NAME.up` and `NAME.down` for each adapted layer of `model.base_model`, and the values of `row_ids`
    in the "input" matrix and, if it is untied, the "output" matrix.
    """
    layer_names = [key.removesuffix(".up") for key in trained if key.endswith(".up")]
    plan = _ExportPlan(base, edit, layer_names)
    for name in layer_names:
        plan.merge_adapter(name, trained[f"{name}.up"], trained[f"{name}.down"], lora_scale)
    if "input" in trained:
        plan.replace_rows(row_ids, trained["input"], trained.get("output", trained["input"]))
    write_text(output_directory / "config.json", format_export_config(base.config, plan.layout.config, edit))
    write_shards(plan.build_tensors(), base, output_directory)
    copy_base_files(base, list_companion_files(base), output_directory)


def is_token_table(key: str, tensor: StoredTensor, vocabulary_size: int) -> bool:
    """Recognize an embedding or head without a model that describes it, as for multi-token prediction."""
    return tensor.shape[:1] == (vocabulary_size,) and bool(_TOKEN_TABLE_KEY.search(key))


class _ExportPlan:
    """The tensors of an export, each as a stored tensor of the base and the transforms to apply to it."""

    def __init__(self, base: ModelFiles, edit: VocabularyEdit, layer_names: Sequence[str]) -> None:
        self._base, self._edit, self.layout = base, edit, (layout := CheckpointLayout(base))
        self._tensors = {key: OutputTensor(tensor, tensor.shape) for key, tensor in layout.tensors.items()}
        self._keys_by_name = dict(layout.keys_by_name)
        input_layer, output_layer = layout.model.get_input_embeddings(), layout.model.get_output_embeddings()
        for layer in input_layer, output_layer:
            if not layout.get_keys(getattr(layer, "weight", torch.empty(0))):
                self._raise_error("its checkpoint has no tensor for the input or the output embeddings")
        self._output_name = next(
            f"{name}.weight" for name, module in layout.model.named_modules() if module is output_layer
        )
        self._export_config = build_export_config(layout.config, edit)
        if edit.rows or edit.is_read_only:
            resized_model = build_resized_model(layout.model, edit)
            self._store_untied_tensors(resized_model.state_dict(keep_vars=True))
            if edit.rows:
                self._resize_tables(find_token_tables(layout.model, resized_model))
        for name in layer_names:
            self._validate_layer(name)

    def _raise_error(self, reason: str) -> NoReturn:
        raise VocabRayError(f"{self._base.name} cannot be exported: {reason}.")

    def _get_keys(self, names: Sequence[str]) -> list[str]:
        return [key for name in names for key in self._keys_by_name.get(name, [])]

    def _add_transform(self, key: str, transform: Callable[[Tensor], Tensor]) -> None:
        tensor = self._tensors[key]
        self._tensors[key] = replace(tensor, transforms=(*tensor.transforms, transform))

    def _validate_dtype(self, key: str) -> None:
        if (dtype := self._tensors[key].source.dtype) not in DTYPES:
            self._raise_error(f"the tensor {key} has dtype {dtype}, which cannot be edited")

    def _store_untied_tensors(self, resized_state: Mapping[str, Tensor]) -> None:
        """Copy each tensor that the base stores once for several names, to the names that the export unties."""
        layout, groups = self.layout, dict[object, list[str]]()
        for name, tensor in resized_state.items():
            is_untied_output = self._edit.is_read_only and name == self._output_name
            groups.setdefault(name if is_untied_output else id(tensor), []).append(name)
        for name, *aliases in groups.values():
            if name not in layout.state:
                self._raise_error(f"with untied embeddings it needs the tensor {name}, which its checkpoint lacks")
            if not self._get_keys([name, *aliases]) and (source_keys := layout.get_keys(layout.state[name])):
                self._keys_by_name[name] = [key := layout.build_key(name)]
                self._tensors[key] = self._tensors[source_keys[0]]

    def _resize_tables(self, tables: Mapping[str, TokenTable]) -> None:
        layout, edit = self.layout, self._edit
        old_size, new_size = (config.get_text_config().vocab_size for config in (layout.config, self._export_config))
        for part in (getattr(layout.config, name, None) for name in layout.config.sub_configs):
            if max(edit.ids) >= (offset := getattr(part, "vocab_offset", None) or edit.total_rows):
                self._raise_error(f"it reads ids from {offset:,} as image or audio tokens; use --max-growth 0")
        if sum(table.kind == "matrix" for table in tables.values()) < 2:
            self._raise_error("the size of its embeddings does not follow vocab_size in config.json")
        tables_by_key = {
            key: TokenTable("auxiliary", 0, new_size)
            for key, tensor in layout.tensors.items()
            if not layout.is_loaded(key) and is_token_table(key, tensor, old_size)
        }
        for name, table in tables.items():
            shape = tuple(layout.state[name].shape)
            for key in self._get_keys([name]):
                stored_shape = self._tensors[key].shape
                if stored_shape not in (shape, _replace_size(shape, table.dimension, old_size)):
                    self._raise_error(f"the tensor {key} has shape {stored_shape}, and {name} has {shape}")
                # transformers drops the padding rows of some heads when it loads them.
                tables_by_key[key] = table if stored_shape == shape else replace(table, row_count=new_size)
        for key, table in tables_by_key.items():
            self._validate_dtype(key)
            tensor = self._tensors[key]
            if table.row_count < max(max(edit.ids) + 1, tensor.shape[table.dimension]):
                self._raise_error(f"the tensor {key} depends on the vocabulary size, but has no row for each token")
            self._tensors[key] = replace(tensor, shape=_replace_size(tensor.shape, table.dimension, table.row_count))
            self._add_transform(key, partial(table.resize_rows, edit=edit))

    def _validate_layer(self, layer_name: str) -> None:
        layout = self.layout
        weight = layout.model.base_model.get_submodule(layer_name).weight
        if not (keys := self._get_keys(names := layout.get_names(weight))):
            self._raise_error(f"its checkpoint has no tensor for the layer {layer_name}")
        if len({layout.model.get_submodule(name.rpartition(".")[0]) for name in names}) > 1:
            self._raise_error(f"{names[0]} and {names[1]} are tied, so an adapter cannot be merged into one of them")
        for key in keys:
            self._validate_dtype(key)
            if not self._is_converted(key) and self._tensors[key].shape != weight.shape:
                self._raise_error(f"the tensor {key} does not have the shape of {layer_name}, {tuple(weight.shape)}")

    def _is_converted(self, key: str) -> bool:
        return key in self.layout.tensors and self.layout.is_converted(key)

    def merge_adapter(self, layer_name: str, up: Tensor, down: Tensor, scale: float) -> None:
        layer = self.layout.model.base_model.get_submodule(layer_name)
        left, right = (down.T, up.T) if isinstance(layer, Conv1D) else (up, down)

        def add_update(values: Tensor, key: str, name: str) -> Tensor:
            values = values.to(torch.promote_types(values.dtype, torch.float32))
            if not self._is_converted(key):
                return values.addmm_(left.to(values), right.to(values), alpha=scale)
            indices, update = self.layout.trace_elements(key, name), left.to(values) @ right.to(values)
            values.view(-1).index_add_(0, indices[indices >= 0], update[indices >= 0], alpha=scale)
            return values

        for name in self.layout.get_names(layer.weight):
            for key in self._get_keys([name]):
                self._add_transform(key, partial(add_update, key=key, name=name))

    def replace_rows(self, row_ids: Sequence[int], input_rows: Tensor, output_rows: Tensor) -> None:
        def write_rows(values: Tensor, rows: Tensor) -> Tensor:
            return values.index_copy_(0, torch.tensor(row_ids, dtype=torch.long), rows.to(values))

        names = self.layout.get_names(self.layout.model.get_input_embeddings().weight)
        for key in self._get_keys([name for name in names if name != self._output_name]):
            self._add_transform(key, partial(write_rows, rows=input_rows))
        for key in self._get_keys([self._output_name]):
            self._add_transform(key, partial(write_rows, rows=output_rows))

    def build_tensors(self) -> dict[str, OutputTensor]:
        layout, tensors = self.layout, dict(self._tensors)
        if is_exported_as_llama(layout.config, self._edit):
            for key, tensor in layout.tensors.items():
                if key.endswith("o_proj.weight"):
                    bias = OutputTensor(tensor, tensor.shape[:1], (lambda weight: weight.new_zeros(len(weight)),))
                    tensors[key.removesuffix("weight") + "bias"] = bias
        prefix = f"{layout.model.base_model_prefix}."
        is_headless = all(key not in layout.state for key in layout.tensors) and any(
            prefix + key in layout.state for key in layout.tensors
        )
        if is_headless and self._output_name in tensors:
            # Transformers 4 rejects a head beside keys that lack the prefix, as those of GPT-2 do.
            return {key if key == self._output_name else prefix + key: tensor for key, tensor in tensors.items()}
        return tensors


def _replace_size(shape: tuple[int, ...], dimension: int, size: int) -> tuple[int, ...]:
    return (*shape[:dimension], size, *shape[dimension + 1 :])
