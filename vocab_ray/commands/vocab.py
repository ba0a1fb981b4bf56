"""`vocab`: a model and a corpus in, a tokenizer out."""

import tempfile
from pathlib import Path
from typing import Unpack, cast

from vocab_ray.cluster.executor import open_executor
from vocab_ray.commands.keywords import VocabKeywords
from vocab_ray.commands.options import VocabOptions
from vocab_ray.data.sources import find_sources
from vocab_ray.pipeline.stages.corpus import count_corpus, read_corpus
from vocab_ray.pipeline.stages.vocabulary import (
    build_vocabulary_metrics,
    create_undertrained_detector,
    install_tokenizer_files,
    log_omitted_files,
)
from vocab_ray.progress import log_progress
from vocab_ray.results import VocabResult
from vocab_ray.settings import StrPath, parse_options
from vocab_ray.storage import remote
from vocab_ray.storage.files import SourceNames
from vocab_ray.storage.model_files import ModelFiles, find_model
from vocab_ray.storage.output_directory import lock_output_directory, validate_output_directory
from vocab_ray.vocabulary.choosing import VocabularyBuilder, validate_vocabulary_settings
from vocab_ray.vocabulary.rules import TokenRules
from vocab_ray.vocabulary.spans import SpanSplitter
from vocab_ray.vocabulary.tokenizer import ModelTokenizer
from vocab_ray.vocabulary.writer import write_tokenizer


def vocab(model: StrPath, corpus: SourceNames, out: StrPath, **options: Unpack[VocabKeywords]) -> VocabResult:
    """Write an adapted tokenizer to `out`, without training.

    Args:
        model: A hub name or a directory.
        corpus: Files, directories, globs, URIs or a `datasets` name.
        out: The output directory: new, empty, or an earlier run's.
        **options: See `vocab-ray vocab --help`, or docs/options.md.

    Returns:
        The changed rows, the invariant checks, and the tokens saved on held-out documents.

    Raises:
        VocabRayError: An option or input is invalid, or the tokenizer violates an invariant.
    """
    settings = parse_options(VocabOptions, options)
    sources = find_sources(corpus, settings.corpus)
    use_weights = settings.weights.weights
    files = find_model(model, with_weights=bool(use_weights))
    output_directory = validate_output_directory(out, "vocab", files.directory)
    if use_weights is None:
        use_weights = files.has_weights and not files.is_from_hub
    base = ModelTokenizer.from_file(files)
    needs_weights = settings.vocabulary.needs_weights and base.supports_undertrained_detection
    use_weights &= needs_weights
    rules = TokenRules(base, settings.vocabulary.method, settings.rules)
    validate_vocabulary_settings(base, rules, settings.vocabulary)
    splitter = SpanSplitter.from_tokenizer(base)

    with (
        lock_output_directory(output_directory, "vocab"),
        open_executor(settings.cluster) as executor,
        executor.cluster.create_scratch_directory(output_directory.parent) as scratch_directory,
    ):
        corpus_data = read_corpus(sources, settings.corpus, scratch_directory, executor=executor)
        held_out = corpus_data.read_held_out()
        counts = count_corpus(corpus_data, splitter, rules.min_documents, executor)
        if needs_weights and not use_weights:
            log_progress("Without weights, under-trained tokens cannot be found; --weights would look for them")
        edit = VocabularyBuilder.from_counts(corpus_data, counts, splitter, rules).build_edit(
            settings.vocabulary, rules, create_undertrained_detector(base) if use_weights else None
        )

        with tempfile.TemporaryDirectory(prefix=".partial-", dir=output_directory) as partial_directory:
            write_tokenizer(base, edit, Path(partial_directory))
            adapted = ModelTokenizer.from_file(ModelFiles.from_directory(Path(partial_directory)))
            metrics = build_vocabulary_metrics(base, adapted, edit, held_out)
            log_omitted_files(Path(partial_directory))
            install_tokenizer_files(Path(partial_directory), output_directory)
    summary = {"out": remote.format_path(output_directory), "method": rules.method, "used_weights": use_weights}
    return cast(VocabResult, {**summary, **metrics, "duplicate_percent": corpus_data.duplicate_percent})
