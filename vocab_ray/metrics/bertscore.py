"""BERTScore (Zhang et al., 2020): F1 without idf weights or rescaling, the default of the bert-score package.

That package truncates to the encoder's context. Here a long text is encoded in windows, and every token is matched.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from vocab_ray.errors import VocabRayError
from vocab_ray.model.encoder import Encoder, split_windows
from vocab_ray.storage.model_files import ModelFiles

# The authors' best layer by architecture and depth. Other encoders use 3/4 of their depth, as BERT does.
_BEST_LAYERS = {("roberta", 12): 10, ("roberta", 24): 17, ("xlm-roberta", 24): 17, ("distilbert", 6): 5}
_TOKENS_PER_BATCH = 100_000
_MAX_SIMILARITY_ELEMENTS = 2**24  # the whole matrix is quadratic in the length of the texts

# A text's unit-norm hidden states, and a mask that excludes special tokens.
_EncodedText = tuple[Tensor, Tensor]


def select_encoder_layer(files: ModelFiles, requested_layer: int | None) -> int:
    layer_count = files.get_config_value("num_hidden_layers") or 0
    if (requested_layer or 1) > layer_count:
        raise VocabRayError(
            f"{files.name} has {layer_count} encoder layers, so BERTScore cannot use layer {requested_layer or 1}."
        )
    best_layer = _BEST_LAYERS.get((files.config["model_type"], layer_count), math.ceil(0.75 * layer_count))
    return requested_layer or best_layer


class BertScorer:
    def __init__(self, files: ModelFiles, layer: int) -> None:
        self._encoder = Encoder(files, layer)

    def __call__(self, predictions: Sequence[str], references: Sequence[str]) -> list[float]:
        """Return each pair's score, from 0 to 100. A reference shared by several systems is encoded once."""
        texts = list({*predictions, *references})
        ids = dict(zip(texts, self._encoder.tokenizer.encode(texts), strict=True))
        indices_by_reference = defaultdict(list)
        for index, (prediction, reference) in enumerate(zip(predictions, references, strict=True)):
            if ids[prediction] and ids[reference]:
                indices_by_reference[reference].append(index)
        scores, pending = [0.0] * len(references), list(indices_by_reference.values())
        while pending:
            batch: list[int] = []
            token_count = 0
            while pending and token_count < _TOKENS_PER_BATCH:
                batch += (indices := pending.pop())
                token_count += len(ids[references[indices[0]]]) + sum(len(ids[predictions[index]]) for index in indices)
            encoded = self._encode_texts(
                {text: ids[text] for index in batch for text in (predictions[index], references[index])}
            )
            for index in batch:
                scores[index] = _compute_f1(encoded[predictions[index]], encoded[references[index]])
        return scores

    def _encode_texts(self, texts: dict[str, list[int]]) -> dict[str, _EncodedText]:
        window_texts, windows = [], []
        for text, ids in texts.items():
            windows += (text_windows := split_windows(ids, self._encoder.max_window_tokens))
            window_texts += [text] * len(text_windows)
        states_by_text, masks_by_text = defaultdict(list), defaultdict(list)
        for index, states in self._encoder.iter_hidden_states(windows):
            is_content = torch.zeros(len(states), dtype=torch.bool, device=states.device)
            is_content[self._encoder.content_slice] = True
            states_by_text[window_texts[index]].append(torch.nn.functional.normalize(states))
            masks_by_text[window_texts[index]].append(is_content)
        return {text: (torch.cat(states_by_text[text]), torch.cat(masks_by_text[text])) for text in states_by_text}


def _compute_f1(prediction: _EncodedText, reference: _EncodedText) -> float:
    """Compute F1. Special tokens are match candidates, but are excluded from both means."""
    row_maxima, column_maxima = [], reference[0].new_full((len(reference[0]),), -1)
    for block in prediction[0].split(max(_MAX_SIMILARITY_ELEMENTS // len(reference[0]), 1)):
        similarity = block @ reference[0].T
        row_maxima.append(similarity.amax(1))
        column_maxima = torch.maximum(column_maxima, similarity.amax(0))
    precision, recall = torch.cat(row_maxima)[prediction[1]].mean(), column_maxima[reference[1]].mean()
    return min(float(200 * precision * recall / (precision + recall)), 100.0)
