"""Hidden states of any encoder, for BERTScore and for finding similar texts."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.utils import logging

from vocab_ray.errors import VocabRayError, translate_errors
from vocab_ray.model.loading import configure_libraries, select_default_precision
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_BATCH_TOKENS = {"cpu": 1024, "cuda": 32_768}


class _OneDnnLinear(nn.Module):
    """A linear layer on oneDNN, which unlike torch's default float32 product is also fast on AMD processors."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = layer.weight.data.to_mkldnn()
        self.bias = None if layer.bias is None else layer.bias.data.to_mkldnn()

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x.to_mkldnn(), self.weight, self.bias).to_dense()


class Encoder:
    def __init__(self, files: ModelFiles, layers: int | None = None, device: str | None = None) -> None:
        """Load the first `layers` layers, or all. `files` may also be a decoder."""
        files = files.download(weights="any")
        self.tokenizer = ModelTokenizer.from_pretrained(files)
        self.device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        self._model = _load_encoder(files, layers, self.device).to(self.device)
        if self.device == "cpu" and self._model.dtype == torch.float32 and torch.backends.mkldnn.is_available():
            for name, layer in list(self._model.named_modules()):
                if type(layer) is nn.Linear:
                    self._model.set_submodule(name, _OneDnnLinear(layer))
        self._prefix_ids = self.tokenizer.start_ids
        self._suffix_ids = self.tokenizer.backend.encode("").ids[len(self._prefix_ids) :]
        config = self._model.config
        # RoBERTa's first two positions are never used.
        positions = getattr(config, "max_position_embeddings", 512) - 2 * ("roberta" in config.model_type)
        self.max_window_tokens = min(positions, self.tokenizer.hf_tokenizer.model_max_length) - len(
            self._prefix_ids + self._suffix_ids
        )

    @property
    def content_slice(self) -> slice:
        """The slice of a window that excludes its special tokens."""
        return slice(len(self._prefix_ids), -len(self._suffix_ids) or None)

    @torch.inference_mode()
    def iter_hidden_states(self, windows: Sequence[Sequence[int]]) -> Iterator[tuple[int, Tensor]]:
        """Yield each window's index and last hidden states, with special tokens. Batches have similar lengths."""
        order = sorted(range(len(windows)), key=lambda index: -len(windows[index]))
        start = 0
        while start < len(order):
            indices = order[start : start + max(_BATCH_TOKENS[self.device] // (len(windows[order[start]]) + 2), 1)]
            start += len(indices)
            rows = [torch.tensor([*self._prefix_ids, *windows[index], *self._suffix_ids]) for index in indices]
            ids = nn.utils.rnn.pad_sequence(rows, True, self.tokenizer.hf_tokenizer.pad_token_id or 0).to(self.device)
            mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
            hidden = self._model(input_ids=ids, attention_mask=mask.to(self.device)).last_hidden_state
            yield from ((index, states[: len(row)]) for index, row, states in zip(indices, rows, hidden, strict=True))

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return each text's mean state at unit length. A long text is encoded in windows, all of which count."""
        length = self.max_window_tokens
        if configured_length := self.tokenizer.files.read_config_file("sentence_bert_config.json").get(
            "max_seq_length"
        ):
            length = min(length, configured_length - len(self._prefix_ids + self._suffix_ids))
        windows_by_text = [split_windows(ids or [0], length) for ids in self.tokenizer.encode(texts)]
        text_indices = [index for index, windows in enumerate(windows_by_text) for _ in windows]
        sums: dict[int, Tensor] = {}
        for window_index, states in self.iter_hidden_states(
            [window for windows in windows_by_text for window in windows]
        ):
            text_index = text_indices[window_index]
            sums[text_index] = states.float().sum(0) + sums.get(text_index, 0)
        return nn.functional.normalize(torch.stack([sums[index] for index in range(len(texts))])).cpu().numpy()


def split_windows(ids: Sequence[int], max_length: int) -> list[Sequence[int]]:
    """Split `ids` into the fewest consecutive windows of near-equal length that hold at most `max_length` each."""
    count = -(-len(ids) // max_length)
    return [ids[len(ids) * index // count : len(ids) * (index + 1) // count] for index in range(count)]


def is_decoder(files: ModelFiles) -> bool:
    return not files.is_encoder_decoder and files.config.get("model_type") not in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def _load_encoder(files: ModelFiles, layers: int | None, device: str) -> Any:
    configure_libraries()
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # it would list every weight that is left out on purpose
    try:
        with translate_errors(f"The encoder {files.name} does not load"):
            config = AutoConfig.from_pretrained(files.directory, trust_remote_code=False)
            model, loading_info = AutoModel.from_pretrained(
                files.directory,
                dtype=select_default_precision(config, device) if is_decoder(files) else torch.float32,
                trust_remote_code=False,
                weights_only=True,
                output_loading_info=True,
                **({"num_hidden_layers": layers} if layers else {}),
            )
    finally:
        logging.set_verbosity(verbosity)
    if missing := [name for name in loading_info["missing_keys"] if "pooler" not in name]:
        raise VocabRayError(f"The weights of {files.name} lack {min(missing)}, which would be left random.")
    model.config.use_cache = False
    return model.get_encoder() if model.config.is_encoder_decoder else model
