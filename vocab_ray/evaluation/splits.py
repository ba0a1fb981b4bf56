"""Writing the train and test sets of `split` and `run`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from vocab_ray.cluster.data import Worker
from vocab_ray.cluster.executor import Executor
from vocab_ray.data.pairs import Pair, write_pairs
from vocab_ray.results import SPLITS_VERSION, SplitsMetrics
from vocab_ray.storage import remote
from vocab_ray.storage.files import write_json
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.storage.records import (
    BATCH_CHARACTERS,
    batch_records,
    select_records,
)
from vocab_ray.summarization.settings import SplitSettings
from vocab_ray.summarization.splits import (
    GIVEN_SPLIT,
    PairMetrics,
    build_split_metrics,
    measure_pairs,
    select_test_indices,
)
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

SPLITS_FILE = "splits.json"
_PAIRS_PER_BATCH, _CHARACTERS_PER_BATCH = 2048, 8 * BATCH_CHARACTERS


@contextmanager
def _open_measurer(files: ModelFiles) -> Iterator[Callable[[Sequence[Pair]], PairMetrics]]:
    yield partial(measure_pairs, ModelTokenizer.from_file(files.download()))


def write_splits(
    files: ModelFiles,
    pairs: Sequence[Pair],
    settings: SplitSettings,
    executor: Executor,
    output_directory: Path,
    given_test_count: int = 0,
) -> SplitsMetrics:
    """Write each split's train and test pairs. A nonzero `given_test_count` makes the last pairs the only test set."""
    batches = list(
        executor.map(
            Worker(partial(_open_measurer, files)), batch_records(pairs, _PAIRS_PER_BATCH, _CHARACTERS_PER_BATCH)
        )
    )
    pair_metrics = {name: [value for batch in batches for value in batch[name]] for name in batches[0]}
    if given_test_count:
        test_indices = {GIVEN_SPLIT: [*range(len(pairs) - given_test_count, len(pairs))]}
    else:
        test_indices = select_test_indices(pairs, pair_metrics, settings)
    # Delete the old files first, so that an interruption cannot pair a new test set with an old training set.
    for file in (SPLITS_FILE, *(f"{name}/{part}.parquet" for name in test_indices for part in ("train", "test"))):
        remote.remove_path(output_directory / file)
    for name, test in test_indices.items():
        for part, indices in ("train", sorted(set(range(len(pairs))) - set(test))), ("test", test):
            write_pairs(select_records(pairs, indices), output_directory / name / f"{part}.parquet")
    splits = {name: build_split_metrics(pair_metrics, test) for name, test in test_indices.items()}
    metrics: SplitsMetrics = {"format_version": SPLITS_VERSION, "pairs": len(pairs), "splits": splits}
    write_json(output_directory / SPLITS_FILE, metrics)
    return metrics
