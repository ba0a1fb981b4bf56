"""Selecting and validating the pairs for fine-tuning."""

from collections import Counter
from collections.abc import Sequence

from vocab_ray.data.pairs import Pair
from vocab_ray.errors import VocabRayError
from vocab_ray.generation.prompt_encoder import PromptEncoder
from vocab_ray.progress import log_progress
from vocab_ray.storage.records import (
    map_records,
    select_records,
)
from vocab_ray.summarization.prompts import PromptBuilder, PromptContent
from vocab_ray.summarization.task import Task

_MIN_USABLE_FRACTION = 0.5
_MAX_LISTED_SYMBOLS = 12


def select_whole_pairs(task: Task, encoders: Sequence[PromptEncoder], pairs: Sequence[Pair]) -> Sequence[Pair]:
    """Return the pairs whose prompt and answer fit the context of every encoder, and log how many do not.

    A truncated source would teach the model to state what it has not read, and a truncated answer never to stop.
    """
    prompt_builder = PromptBuilder(task, encoders)
    lengths = [
        [sum(map(len, prompt_builder.encode_example(PromptContent(pair), encoder))) for encoder in encoders]
        for pair in pairs
    ]
    selected = [
        index
        for index, pair_lengths in enumerate(lengths)
        if all(length <= encoder.context_length for length, encoder in zip(pair_lengths, encoders, strict=True))
    ]
    if too_long_count := len(pairs) - len(selected):
        problem = (
            f"{too_long_count:,} of {len(pairs):,} pairs exceed the context of {prompt_builder.context_length:,} "
            f"tokens (the longest has {max(map(max, lengths)):,})"
        )
        if len(selected) < _MIN_USABLE_FRACTION * len(pairs):
            raise VocabRayError(f"{problem}. Raise --context, use a model with a longer context, or remove them.")
        log_progress(f"{problem}, and are excluded from training")
    return select_records(pairs, selected)


def describe_unknown_characters(encoder: PromptEncoder, pairs: Sequence[Pair], columns: Sequence[str]) -> str | None:
    """Return a sentence that counts the pairs with a character that encodes to the unknown token, or None."""
    unknown_id = encoder.tokenizer.hf_tokenizer.unk_token_id
    if unknown_id is None or encoder.tokenizer.is_byte_level:
        return None
    character_sets = map_records(lambda pair: set[str]().union(*(pair[column] for column in columns)), pairs)
    counts = Counter(character for characters in character_sets for character in characters)
    alphabet = sorted(counts, key=lambda character: (-counts[character], character))
    unknown = [c for c, ids in zip(alphabet, encoder.tokenizer.encode(alphabet), strict=True) if unknown_id in ids]
    if not unknown:
        return None
    numbers = [number for number, characters in enumerate(character_sets, 1) if not characters.isdisjoint(unknown)]
    # Letters are not listed, since rare ones can identify a name.
    symbols = " ".join([c for c in unknown if c.isprintable() and not c.isalpha()][:_MAX_LISTED_SYMBOLS])
    return (
        f"{len(numbers):,} of {len(pairs):,} pairs, first number {numbers[0]:,}, have characters that "
        f"{encoder.tokenizer.files.public_name} cannot read or write "
        f"({len(unknown):,} distinct{f', such as {symbols}' if symbols else ''})."
    )


def validate_characters(
    encoder: PromptEncoder, task: Task, pairs: Sequence[Pair], allow_unknown_characters: bool
) -> None:
    if problem := describe_unknown_characters(encoder, pairs, [*task.columns, "summary"]):
        if not allow_unknown_characters:
            raise VocabRayError(f"{problem} Add them with `adapt --include`, or give --allow-unknown-characters.")
        log_progress(problem)
