"""The stage that writes the dataset and initial embeddings of `finetune`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from vocab_ray.model.export import validate_exportable
from vocab_ray.model.rows import init_existing_embeddings
from vocab_ray.pipeline.stages.base import load_tokenizer
from vocab_ray.pipeline.stages.dataset import save_dataset
from vocab_ray.pipeline.stages.model_stage import ModelStage
from vocab_ray.storage.files import write_json
from vocab_ray.train.examples import Examples
from vocab_ray.train.job import EXAMPLE_IDS_FILE, save_embedding_init
from vocab_ray.train.lora import find_adaptable_layers
from vocab_ray.train.probes import TRAITS_FILE, probe_architecture
from vocab_ray.train.sampling import batch_by_length
from vocab_ray.train.validation import validate_trainable
from vocab_ray.vocabulary.edit import VocabularyEdit


@dataclass(frozen=True, kw_only=True)
class PairDatasetStage(ModelStage):
    name: str = "pairs"
    edit: VocabularyEdit
    examples: Examples
    mean_length: int
    epochs: int
    global_batch_size: int
    seed: int

    def get_key_fields(self) -> dict[str, Any]:
        """Serialize `examples` as a list. A digest would change the key under which stored runs resume."""
        examples = orjson.Fragment(b"[%s]" % b",".join(map(orjson.dumps, self.examples)))
        return super().get_key_fields() | {"examples": examples}

    def run(self, output_directory: Path) -> None:
        tokenizer, model, rng = (
            load_tokenizer(self.base.files),
            self.base.load_model(),
            np.random.default_rng(self.seed),
        )
        validate_exportable(self.base.files.download(weights="safetensors"), self.edit, [*find_adaptable_layers(model)])
        write_json(output_directory / TRAITS_FILE, probe_architecture(model))
        sequences = batch_by_length(self.examples.spans, self.epochs, self.global_batch_size, rng)
        np.save(output_directory / EXAMPLE_IDS_FILE, self.examples.ids)
        save_dataset(sequences, len(sequences) * self.mean_length, tokenizer, output_directory)
        initial_values = init_existing_embeddings(model, self.edit.ids, is_read_only=self.edit.is_read_only)
        save_embedding_init(initial_values, output_directory)
        validate_trainable(model)
