"""The inputs of a training worker."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.torch import save_file

from vocab_ray.metrics.bits_per_byte import ScoringInputs
from vocab_ray.model.rows import EmbeddingInit
from vocab_ray.storage import remote
from vocab_ray.storage.files import read_json
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.train.config import TrainConfig
from vocab_ray.train.examples import Examples
from vocab_ray.train.packing import Batch
from vocab_ray.vocabulary.edit import VocabularyEdit

SEQUENCES_FILE, TOKEN_SIZES_FILE, EMBEDDING_INIT_FILE = "rows.npy", "token_sizes.npy", "row_starts.safetensors"
DATASET_LENGTH_FILE, HIDDEN_VARIANCES_FILE = "tokens.json", "hidden_variances.npy"
EXAMPLE_IDS_FILE = "example_ids.npy"  # if it exists, SEQUENCES_FILE holds `Examples.spans`


@dataclass(frozen=True)
class TrainingJob:
    model_files: ModelFiles
    edit: VocabularyEdit
    config: TrainConfig
    embedding_init_directory: Path
    validation: ScoringInputs
    reference_ids: list[int]
    dataset_directory: Path  # holds the sequences in training order, and each id's size in bytes
    initial_checkpoint: Path | None  # the best checkpoint of the round that this one continues
    output_directory: Path
    has_examples: bool = False  # whether each sequence is a prompt and its answer, and not running text

    @property
    def row_ids(self) -> list[int]:
        return get_trainable_row_ids(self.edit, self.config)

    @property
    def token_count(self) -> int:
        return read_json(remote.download_files(self.dataset_directory / DATASET_LENGTH_FILE))

    def build_batch(self, sequences: np.ndarray) -> Batch:
        return Batch.from_examples(sequences) if self.has_examples else Batch.from_packed_rows(sequences)

    def load_sequences(self) -> np.ndarray | Examples:
        return load_sequences(remote.download_files(self.dataset_directory))


def load_sequences(directory: Path) -> np.ndarray | Examples:
    """Return a dataset's sequences in training order. A slice of the result is an array for `build_batch`."""
    rows = np.load(directory / SEQUENCES_FILE, mmap_mode="r")
    has_flat_ids = (directory / EXAMPLE_IDS_FILE).exists()
    return Examples(np.load(directory / EXAMPLE_IDS_FILE, mmap_mode="r"), rows) if has_flat_ids else rows


def get_trainable_row_ids(edit: VocabularyEdit, config: TrainConfig) -> list[int]:
    return list(range(edit.total_rows)) if config.is_paper else edit.ids


def save_embedding_init(initial_values: EmbeddingInit, directory: Path) -> None:
    flat = {
        f"{matrix}/{name}": value.contiguous().clone()
        for matrix in initial_values
        for name, value in initial_values[matrix].items()
    }
    save_file(flat, directory / EMBEDDING_INIT_FILE)
