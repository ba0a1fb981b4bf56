"""`audit`: a tokenizer and a corpus in, fragmentation, projected savings and a recommendation out."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any, Unpack, cast, get_args

from vocab_ray.cluster.executor import Executor, open_executor
from vocab_ray.commands.keywords import AuditKeywords
from vocab_ray.commands.options import AuditOptions
from vocab_ray.data.corpus import Corpus, read_shard
from vocab_ray.data.sources import find_sources
from vocab_ray.errors import VocabRayError, translate_errors
from vocab_ray.metrics.fragmentation import measure_fragmentation
from vocab_ray.pipeline.audit import BUDGETS, compare_tokenizers, count_tokens, project_savings
from vocab_ray.pipeline.stages.corpus import count_corpus, read_corpus
from vocab_ray.reporting.html import render_audit_report, select_example_sentences, select_example_tokens
from vocab_ray.results import AuditResult, Recommendation, SplitWordMetrics, TokenizerComparisonResult
from vocab_ray.settings import Settings, format_flag, parse_options
from vocab_ray.storage.files import SourceNames, normalize_names, write_text
from vocab_ray.storage.model_files import ModelFiles, find_models
from vocab_ray.storage.temporary import create_temporary_directory
from vocab_ray.vocabulary.choosing import VocabularyBuilder
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.identifiers import select_printable_words
from vocab_ray.vocabulary.piece_slots import count_replaceable_pieces
from vocab_ray.vocabulary.rules import TokenRules
from vocab_ray.vocabulary.settings import Method
from vocab_ray.vocabulary.spans import SpanSplitter
from vocab_ray.vocabulary.tokenizer import ModelTokenizer
from vocab_ray.vocabulary.writer import write_tokenizer

_MAX_COMMAND_SOURCES = 4


def audit(
    model: SourceNames, corpus: SourceNames = (), **options: Unpack[AuditKeywords]
) -> AuditResult | TokenizerComparisonResult:
    """Measure how a tokenizer splits a corpus, what each method and budget would save, and whether that is worth it.

    Args:
        model: One or more hub names or directories. No weights are read.
        corpus: Files, directories, globs, URIs or a `datasets` name. Optional with `terms`.
        **options: See `vocab-ray audit --help`, or docs/options.md.

    Returns:
        Fragmentation, projected savings and a `recommendation`. With several models, `compare`, `terms` or `words`, a
        comparison of the tokenizers instead.

    Raises:
        VocabRayError: An option or input is invalid.
    """
    settings = parse_options(AuditOptions, options)
    if not (corpus or settings.audit.terms):
        raise VocabRayError("Give --corpus, --terms or both.")
    if len(normalize_names(model)) > 1 or settings.audit.compare or settings.audit.terms or settings.audit.words:
        for name in settings.audit.model_dump(include={"plot"}, exclude_none=True) | _select_given(settings.forecast):
            raise VocabRayError(f"{format_flag(name)} is for one model's savings, and cannot be used in a comparison.")
        corpora = normalize_names(corpus or ())
        return compare_tokenizers(find_models(model), corpora, settings.audit, settings.rules, settings.corpus)
    _validate_output_path("--plot", settings.audit.plot, (".png", ".svg", ".pdf"))
    _validate_output_path("--report", settings.forecast.report, (".html",))
    sources = find_sources(corpus, settings.corpus)
    (base,) = map(ModelTokenizer.from_file, find_models(model).values())
    with (
        open_executor(settings.cluster) as executor,
        executor.cluster.create_scratch_directory(Path.cwd()) as scratch_directory,
    ):
        corpus_data = read_corpus(sources, settings.corpus, scratch_directory, executor=executor)
        result, edit = _audit_corpus(base, corpus_data, settings, executor)
        if (recommendation := result["recommendation"]) and edit:
            recommendation["command"] = _format_adapt_command(model, corpus, recommendation, settings)
        if settings.forecast.report:
            _write_report(result, base, edit, corpus_data, settings.forecast.report, settings.forecast.quote_examples)
    if settings.audit.plot:
        from vocab_ray.reporting.plots import plot_savings

        plot_savings(result["savings"]).savefig(settings.audit.plot, dpi=160)
    return result


def _audit_corpus(
    base: ModelTokenizer, corpus: Corpus, settings: AuditOptions, executor: Executor
) -> tuple[AuditResult, VocabularyEdit | None]:
    """Return the result, and the edit that it recommends."""
    projections, notes, recommendation, edit = {}, [], None, None
    try:
        base.validate_editable()
        held_out = corpus.read_held_out()
    except VocabRayError as error:
        notes.append(f"No savings are projected. {error}")
        token_count = count_tokens(base, corpus)
        counts = count_corpus(corpus, SpanSplitter.create_generic(), settings.rules.min_documents, Executor())
    else:
        from vocab_ray.pipeline.recommendation import AdaptPlan  # imports torch

        splitter = SpanSplitter.from_tokenizer(base)
        counts = count_corpus(corpus, splitter, settings.rules.min_documents, executor)
        builder = VocabularyBuilder.from_counts(corpus, counts, splitter, TokenRules(base, "words", settings.rules))
        token_count, method_rules, budgets, plan = builder.spans.total_tokens, [], set(BUDGETS), None
        for method in get_args(Method)[: 1 if base.is_unigram else None]:
            try:
                method_rules.append(TokenRules(base, method, settings.rules))
            except VocabRayError as error:
                notes.append(str(error))
        with _note_missing_verdict(notes):
            plan = AdaptPlan.resolve(base, corpus, _select_given(settings.rules), settings.forecast, executor)
            budgets.add(plan.budget)
        projections = project_savings(builder, method_rules, held_out, budgets)
        if plan:
            projection = projections[plan.config.vocabulary.method]
            with _note_missing_verdict(notes):
                recommendation = plan.recommend(projection.points)
                edit = projection.build_edit(recommendation["budget"])
    printable_words = select_printable_words(counts, settings.rules)
    fragmentation = measure_fragmentation(base, map(read_shard, corpus.shard_paths), printable_words)
    result: AuditResult = {
        "documents": corpus.documents,
        "bytes": corpus.size,
        "tokens": token_count,
        "duplicate_percent": corpus.duplicate_percent,
        "words": fragmentation.words,
        **fragmentation.to_metrics(),
        "worst_words": [cast(SplitWordMetrics, asdict(word)) for word in fragmentation.worst_words],
        "savings": {method: projection.points for method, projection in projections.items()},
        "notes": notes,
        "recommendation": recommendation,
    }
    if base.is_unigram:
        result["pieces"] = count_replaceable_pieces(base, settings.rules.script)
    return result, edit


@contextmanager
def _note_missing_verdict(notes: list[str]) -> Iterator[None]:
    """The other results need only a tokenizer, so they are returned for any configuration, or none."""
    try:
        with translate_errors("The forecast does not support this model's configuration"):
            yield
    except VocabRayError as error:
        notes.append(f"There is no verdict. {error}")


def _select_given(settings: Settings) -> dict[str, Any]:
    return settings.model_dump(exclude_defaults=True)


def _format_adapt_command(
    model: SourceNames, corpus: SourceNames, recommendation: Recommendation, settings: AuditOptions
) -> str:
    names = normalize_names(corpus)
    # The command goes into the report, where an expanded glob could name patients and a URL could hold a credential.
    if len(names) > _MAX_COMMAND_SOURCES or any(re.search("://.*[?@]", name) for name in names):
        names = ["CORPUS"]
    # A rerun in an earlier run's directory would replace its model.
    output_name = next(name for number in count(1) if not Path(name := f"runs/adapted-{number}").exists())
    arguments = ["vocab-ray", "adapt", "--model", *normalize_names(model), "--corpus", *names, "--out", output_name]
    options = {"method": recommendation["method"], "budget": recommendation["budget"]}
    if recommendation["device"] == "cuda" or settings.forecast.device:
        options["device"] = recommendation["device"]
    for group in settings.rules, settings.corpus, settings.cluster:
        options |= _select_given(group)
    for name, value in options.items():
        arguments += [format_flag(name)] if value is True else [format_flag(name), str(value)]
    return shlex.join(arguments)


def _write_report(
    result: AuditResult, base: ModelTokenizer, edit: VocabularyEdit | None, corpus: Corpus, path: Path, has_quotes: bool
) -> None:
    examples = select_example_tokens(base, edit) if edit else []
    if edit and has_quotes:
        with create_temporary_directory() as directory:
            write_tokenizer(base, edit, directory)
            adapted = ModelTokenizer.from_file(ModelFiles.from_directory(directory))
            examples = select_example_sentences(base, adapted, edit, corpus.read_held_out())
    write_text(path, render_audit_report(result, base.files.public_name, examples, has_quotes=has_quotes))


def _validate_output_path(flag: str, path: Path | None, suffixes: Sequence[str]) -> None:
    if path and (path.suffix.lower() not in suffixes or not path.parent.is_dir()):
        raise VocabRayError(f"{flag} {path} must be a {' or '.join(suffixes)} file in an existing directory.")
