"""The stage that initializes the embeddings of the new tokens."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vocab_ray.data.corpus import Corpus
from vocab_ray.model.rows import EmbeddingInit, init_calibrated_embeddings, init_mean_embeddings
from vocab_ray.pipeline.stages.base import load_tokenizer
from vocab_ray.pipeline.stages.dataset import TOKEN_COUNTS_FILE, build_span_corruption_rows
from vocab_ray.pipeline.stages.model_stage import ModelStage
from vocab_ray.storage import remote
from vocab_ray.storage.files import write_json
from vocab_ray.storage.stage_cache import StageOutput
from vocab_ray.train.distillation import compute_hidden_variances
from vocab_ray.train.job import HIDDEN_VARIANCES_FILE, save_embedding_init
from vocab_ray.train.model import AdaptedModel
from vocab_ray.train.packing import Batch
from vocab_ray.train.probes import TRAITS_FILE, probe_architecture
from vocab_ray.vocabulary.edit import VocabularyEdit

# The base model's hidden states are sampled on this many tokens, which count as training tokens.
CALIBRATION_TOKENS = 2048
_CALIBRATION_PASSAGE_TOKENS = 128


@dataclass(frozen=True, kw_only=True)
class EmbeddingInitStage(ModelStage):
    name: str = "rows"
    edit: VocabularyEdit
    corpus: Corpus
    dataset: StageOutput
    calibration_tokens: int  # 0 initializes each row to the mean of its pieces

    def format_progress(self) -> str:
        return "Initializing the new embedding rows"

    def run(self, output_directory: Path) -> None:
        initial_values: EmbeddingInit = {}
        model = self.base.load_model()
        write_json(output_directory / TRAITS_FILE, probe_architecture(model))
        if self.calibration_tokens:
            hidden = self._sample_hidden_states(model)
            np.save(output_directory / HIDDEN_VARIANCES_FILE, compute_hidden_variances(hidden).cpu())
            token_counts = np.load(remote.download_files(self.dataset.directory / TOKEN_COUNTS_FILE))
            initial_values = init_calibrated_embeddings(model, self.edit, hidden, token_counts)
        elif self.edit.rows:
            initial_values = init_mean_embeddings(model, self.edit)
        save_embedding_init(initial_values, output_directory)

    @torch.no_grad()
    def _sample_hidden_states(self, model: Any) -> torch.Tensor:
        tokenizer = load_tokenizer(self.base.files)
        documents, remaining = [], self.calibration_tokens
        for text in next(self.corpus.sample_training_documents(2**21))["text"].to_pylist():
            if remaining > 2 and len(ids := tokenizer.start_ids + tokenizer.encode([text[:4000]])[0]) > 2:
                documents.append(ids[: min(_CALIBRATION_PASSAGE_TOKENS, remaining)])
                remaining -= len(documents[-1])
        if self.base.files.is_encoder_decoder:
            batch = Batch.from_examples(build_span_corruption_rows(tokenizer, documents, np.random.default_rng(0)))
        else:
            batch = Batch.from_documents(documents, [1] * len(documents))
        hidden_states = AdaptedModel(model).compute_hidden_states(batch)
        # A first position attends only to itself, so its hidden state is an outlier.
        return torch.cat([states[1:] for states in hidden_states.split(batch.scored_lengths)])
