"""The stage that turns documents into sequences of token ids, in training order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched, chain
from pathlib import Path

import numpy as np

from vocab_ray.cluster.data import Worker
from vocab_ray.cluster.executor import Executor
from vocab_ray.data.corpus import Corpus, read_shard
from vocab_ray.model.span_corruption import SpanCorruption
from vocab_ray.pipeline.stages.base import Stage, load_tokenizer
from vocab_ray.pipeline.stages.conversations import has_conversation_examples, sample_conversation_examples
from vocab_ray.progress import create_progress_bar, log_progress
from vocab_ray.storage.files import write_json
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.storage.stage_cache import StageOutput
from vocab_ray.train.job import DATASET_LENGTH_FILE, SEQUENCES_FILE, TOKEN_SIZES_FILE
from vocab_ray.train.packing import build_example_rows, mark_document_starts, pack_sequences, strip_document_markers
from vocab_ray.train.sampling import (
    compute_pool_tokens,
    interleave_rows,
    sample_shuffled_rows,
    select_by_token_coverage,
)
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

TOKEN_COUNTS_FILE = "token_uses.npy"
_ENCODE_BATCH_SIZE = 256
_MAX_COUNTED_SEQUENCES = 20_000


@dataclass(frozen=True, kw_only=True)
class DatasetStage(Stage):
    corpus: Corpus
    vocabulary: StageOutput
    bytes_per_token: float  # with the adapted tokenizer
    token_count: int
    round_index: int
    sequence_length: int
    global_batch_size: int
    introduces_new_tokens: bool  # whether to prefer the sequences that cover the new tokens
    rehearsal_texts: dict[str, list[str]]
    rehearsal_fraction: float
    seed: int
    executor: Executor
    unkeyed_fields = ("executor",)

    def run(self, output_directory: Path) -> None:
        tokenizer = self._load_adapted_tokenizer()
        edit, rng = VocabularyEdit.load(self.vocabulary.directory), np.random.default_rng([self.seed, self.round_index])
        batch_tokens = self.sequence_length * self.global_batch_size
        sequence_count = self.token_count // batch_tokens * self.global_batch_size
        pool_bytes = int(compute_pool_tokens(max(self.token_count, batch_tokens)) * self.bytes_per_token)
        conversations = sample_conversation_examples(self.corpus, tokenizer, pool_bytes, self.seed + self.round_index)
        documents = chain(
            self._encode_documents(pool_bytes), mark_document_starts(example.ids for example in conversations)
        )
        pool = pack_sequences(documents, self.sequence_length, tokenizer.start_ids)

        # Samples stop at a length limit, so they get no end token.
        prose = _encode_texts(tokenizer, self.rehearsal_texts["prose"], add_end_token=False)
        rehearsal = list(filter(None, [*prose, *tokenizer.encode_with_special_tokens(self.rehearsal_texts["chat"])]))
        rehearsal_count = round(sequence_count * self.rehearsal_fraction) if rehearsal else 0
        if (epochs := (sequence_count - rehearsal_count) / len(pool)) > 1.05:
            log_progress(f"The corpus is read {epochs:.1f} times; training stops once that no longer helps")
        new_ids = edit.ids if self.introduces_new_tokens else []
        sequences = select_by_token_coverage(pool, sequence_count - rehearsal_count, new_ids, rng)
        if rehearsal_count:
            shuffled = mark_document_starts(rehearsal[index] for index in rng.permutation(len(rehearsal)))
            rehearsal_pool = pack_sequences(shuffled, self.sequence_length, tokenizer.start_ids)
            sequences = interleave_rows(sequences, sample_shuffled_rows(rehearsal_pool, rehearsal_count, rng))

        if tokenizer.files.is_encoder_decoder:
            sequences = build_span_corruption_rows(tokenizer, strip_document_markers(sequences[:, :-1]), rng)
        save_dataset(sequences, len(sequences) * self.sequence_length, tokenizer, output_directory)
        pool_ids = strip_document_markers(pool[:_MAX_COUNTED_SEQUENCES]).ravel()
        np.save(output_directory / TOKEN_COUNTS_FILE, np.bincount(pool_ids, minlength=edit.total_rows))

    def _load_adapted_tokenizer(self) -> ModelTokenizer:
        return load_tokenizer(ModelFiles.from_directory(self.vocabulary.directory))

    @contextmanager
    def _open_shard_encoder(self) -> Iterator[Callable[[tuple[Path, np.ndarray]], list[np.ndarray]]]:
        tokenizer = self._load_adapted_tokenizer()

        def encode_shard(selection: tuple[Path, np.ndarray]) -> list[np.ndarray]:
            texts = read_shard(selection[0])["text"].take(selection[1]).to_pylist()
            return list(mark_document_starts(_encode_texts(tokenizer, texts, add_end_token=True)))

        yield encode_shard

    def _encode_documents(self, byte_count: int) -> list[np.ndarray]:
        """Encode the plain documents of a sample shard by shard, then restore the sample's order."""
        index = self.corpus.sample_training_index(byte_count, self.seed + self.round_index)
        if has_conversation_examples(self.corpus, self._load_adapted_tokenizer()):
            index = index[~index["is_conversation"]]
            if not len(index):
                return []
        selections = self.corpus.group_by_shard(index)
        shards = self.executor.map(Worker(self._open_shard_encoder), selections)
        shards_with_progress = create_progress_bar("Tokenizing", len(selections), "shard", iterable=shards)
        documents = [ids for shard in shards_with_progress for ids in shard]
        return [documents[position] for position in np.argsort(np.argsort(index["shard"], kind="stable"))]


def _encode_texts(tokenizer: ModelTokenizer, texts: Sequence[str], *, add_end_token: bool) -> Iterator[list[int]]:
    end_id = tokenizer.hf_tokenizer.eos_token_id
    end_ids = [end_id] if add_end_token and end_id is not None else []
    for batch in batched(texts, _ENCODE_BATCH_SIZE):
        yield from (tokenizer.start_ids + ids + end_ids for ids in tokenizer.encode(batch))


def build_span_corruption_rows(
    tokenizer: ModelTokenizer, sequences: Iterable[Sequence[int]], rng: np.random.Generator
) -> np.ndarray:
    corruption = SpanCorruption(tokenizer)
    return build_example_rows(
        [corruption.build_example([[i] for i in ids], corruption.sample_spans(len(ids), rng)) for ids in sequences]
    )


def save_dataset(sequences: np.ndarray, token_count: int, tokenizer: ModelTokenizer, output_directory: Path) -> None:
    np.save(output_directory / SEQUENCES_FILE, sequences)
    write_json(output_directory / DATASET_LENGTH_FILE, token_count)
    added_ids = tokenizer.added_ids
    sizes = [0 if index in added_ids else len(token) for index, token in enumerate(tokenizer.token_bytes)]
    np.save(output_directory / TOKEN_SIZES_FILE, sizes)
