"""`split`: pairs in, three train and test sets out."""

from typing import Unpack

from vocab_ray.cluster.executor import open_executor
from vocab_ray.commands.keywords import SplitKeywords
from vocab_ray.commands.options import SplitOptions
from vocab_ray.data.pairs import spool_pairs
from vocab_ray.evaluation.splits import write_splits
from vocab_ray.results import SplitResult
from vocab_ray.settings import StrPath, parse_options
from vocab_ray.storage import remote
from vocab_ray.storage.files import SourceNames
from vocab_ray.storage.model_files import find_model
from vocab_ray.storage.output_directory import lock_output_directory, validate_output_directory


def split(model: StrPath, pairs: SourceNames, out: StrPath, **options: Unpack[SplitKeywords]) -> SplitResult:
    """Write `{oov_sd,oov_rs,random}/{train,test}.parquet` to `out`.

    Args:
        model: The hub name or directory whose tokenizer defines OOV words.
        pairs: Tables with the columns `source` and `summary`.
        out: The output directory: new, empty, or an earlier run's.
        **options: See `vocab-ray split --help`, or docs/options.md.

    Returns:
        The sizes of each split, and the statistics of its test set.

    Raises:
        VocabRayError: An option or input is invalid.
    """
    settings = parse_options(SplitOptions, options)
    files = find_model(model, with_weights=False)
    output_directory = validate_output_directory(out, "split", files.directory)
    rows = spool_pairs(pairs, settings.pairs, ("source", "summary"))
    with lock_output_directory(output_directory, "split"), open_executor(settings.cluster) as executor:
        metrics = write_splits(files, rows, settings.split, executor, output_directory)
        remote.upload_files(output_directory)
    return {"out": remote.format_path(output_directory), **metrics}
