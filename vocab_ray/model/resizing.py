"""Giving every tensor that is indexed by token id a row for each new token.

The trainer applies `TokenTable.resize_rows` to a loaded model and the export to stored tensors, so that they agree.
"""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from vocab_ray.model.loading import has_tied_embeddings
from vocab_ray.vocabulary.edit import VocabularyEdit

_SIZE_FIELDS = (
    "vocab_size", "decoder_vocab_size", "output_vocab_size", "unpadded_vocab_size", "vocab_size_per_layer_input",
)  # fmt: skip
_MODULE_SIZE_ATTRIBUTES = (*_SIZE_FIELDS, "num_embeddings", "out_features")
_MEAN_SAMPLE_ROWS = 4096
# "matrix" is the input or output embedding matrix, whose new rows the trainer supplies.
type TableKind = Literal["matrix", "output_bias", "auxiliary"]


@dataclass(frozen=True)
class TokenTable:
    kind: TableKind
    dimension: int  # the one that token ids index
    row_count: int  # after the edit

    def resize_rows(self, values: Tensor, edit: VocabularyEdit) -> Tensor:
        """Return `values` with `row_count` rows and, unless it is a "matrix", the new tokens' rows. It may be modified.

        An appended row that no new token has is the mean row, whose logit is never the greatest.
        """
        rows = values.movedim(self.dimension, 0)
        new_rows = None if self.kind == "matrix" else self._compute_new_rows(rows, edit)
        if self.row_count > len(rows):
            filler = _average_rows(rows[:: len(rows) // _MEAN_SAMPLE_ROWS + 1])
            rows = torch.cat([rows, filler.expand(self.row_count - len(rows), *filler.shape)])
        if new_rows is not None:
            rows[edit.ids] = new_rows
        return rows.movedim(0, self.dimension).contiguous()

    def _compute_new_rows(self, rows: Tensor, edit: VocabularyEdit) -> Tensor:
        if self.kind == "output_bias":  # like the output row, it follows the first piece
            return rows.min() if edit.is_read_only else rows[[row.pieces[0] for row in edit.rows]]
        return torch.stack([_average_rows(rows[list(row.pieces)]) for row in edit.rows])


def _average_rows(rows: Tensor) -> Tensor:
    """Return the mean row, or the last row of an integer table, such as the experts that each token is routed to."""
    return rows.float().mean(0).to(rows.dtype) if rows.is_floating_point() else rows[-1]


def _list_size_fields(config: Any) -> list[tuple[Any, str]]:
    return [
        (part, name)
        for part in (config, config.get_text_config())
        for name in _SIZE_FIELDS
        if vars(part).get(part.attribute_map.get(name, name))
    ]


def resize_config(config: Any, edit: VocabularyEdit) -> None:
    """Raise each vocabulary size in `config` to fit `edit`, and untie the embeddings if it is read-only."""
    for part, name in _list_size_fields(config) if edit.rows else []:
        # The other sizes may exclude padding or image tokens, so they grow only as far as the new ids need.
        required_size = edit.total_rows if name == "vocab_size" else max(edit.ids) + 1
        setattr(part, name, max(getattr(part, name), required_size))
    for part in (config, config.get_text_config()) if edit.is_read_only else ():
        if getattr(part, "tie_word_embeddings", False):
            part.tie_word_embeddings = False


def build_resized_model(model: Any, edit: VocabularyEdit) -> Any:
    """Build the architecture of `model` after `edit`, on the meta device."""
    resize_config(config := deepcopy(model.config), edit)
    with torch.device("meta"):
        return type(model)(config)


def find_token_tables(model: Any, resized_model: Any) -> dict[str, TokenTable]:
    """Return the tensors of `model` whose shape depends on the vocabulary size, by each of their names.

    Comparing with a model of another vocabulary size needs no list of names, and no layer of equal width misleads it.
    """
    fields = _list_size_fields(config := deepcopy(model.config))
    probe_size = 2 * max((getattr(part, name) for part, name in fields), default=0)
    for part, name in fields:
        setattr(part, name, probe_size)
    with torch.device("meta"):
        probe_state = type(model)(config).state_dict()
    output_layer, resized_state = model.get_output_embeddings(), resized_model.state_dict()
    kinds: Mapping[int, TableKind] = {
        id(model.get_input_embeddings().weight): "matrix",
        id(output_layer.weight): "matrix",
        id(getattr(output_layer, "bias", None)): "output_bias",
    }
    return {
        name: TokenTable(kinds.get(id(tensor), "auxiliary"), dimension, resized_state[name].shape[dimension])
        for name, tensor in model.state_dict(keep_vars=True).items()
        if name in probe_state
        for dimension, size in enumerate(tensor.shape)
        if size != probe_state[name].shape[dimension]
    }


@torch.no_grad()
def resize_embeddings(model: Any, edit: VocabularyEdit) -> None:
    """Make a loaded `model` equal to its export for `edit`, except for the adapters and the trained rows."""
    if edit.is_read_only and has_tied_embeddings(model):
        output_layer = model.get_output_embeddings()
        output_layer.weight = nn.Parameter(output_layer.weight.clone(), requires_grad=False)
    if edit.rows:
        resized_model, state = build_resized_model(model, edit), model.state_dict(keep_vars=True)
        tables = {state[name]: table for name, table in find_token_tables(model, resized_model).items()}
        for tensor, table in tables.items():
            tensor.data = table.resize_rows(tensor.data, edit)
        resized_modules = dict(resized_model.named_modules())
        for name, module in model.named_modules():
            sizes = vars(resized_modules.get(name, module))
            vars(module).update({key: sizes[key] for key in _MODULE_SIZE_ATTRIBUTES if key in sizes})
    resize_config(model.config, edit)
