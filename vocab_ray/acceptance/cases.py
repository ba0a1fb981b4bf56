"""The cases of the acceptance check, built from documents without labels. They are text, the same for every model."""

import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import regex

from vocab_ray.data.pairs import Pair
from vocab_ray.metrics.bits_per_byte import WORD_PATTERN, iter_document_passages, split_passages
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

PASSAGE_TOKENS = 200
_MAX_PAIR_SOURCE_TOKENS = 600
_MIN_PASSAGE_WORDS = 12
_CUE_WORDS = 5
_LOOKUPS_PER_PASSAGE = 4
_SUMMARY_LENGTH_RATIO = 0.4
_MIN_TERM_PIECES = 2

_UNITS = (
    r"(?:[mkµμunpcd]?(?:g|[lL]|m|mol|Eq|Gy|Hz)|mcg|mmHg|I?U|bpm|°\s?[CF]|min|h|[kMG]B)(?:/\w{1,5})*"
    r"|(?:second|minute|hour|day|week|month|year|unit|acre|dollar|rupee|euro)s?|per ?cent"
)
# What makes a value part of a longer one, as in "50" followed by "0" or ".5".
VALUE_CONTINUATION = regex.compile(r"[\p{Latin}\d]|[.,]\d")
_END = rf"(?!{VALUE_CONTINUATION.pattern})"
_NUMBER = regex.compile(rf"(?<![\p{{Latin}}\d.,/-])\d+(?:[.,]\d+)*(?P<unit>\s?%|[\s-]?(?:{_UNITS}))?{_END}")
_TERM = regex.compile(
    rf"(?:\b[\p{{Latin}}\p{{Cyrillic}}\p{{Greek}}]{{7,30}}\b|\p{{Katakana}}[\p{{Katakana}}ー]{{3,15}}|\p{{Han}}{{3,8}}){_END}"
)


@dataclass(frozen=True)
class Quotation:
    """The model is asked to quote from `cue` on, and must follow it with `target`."""

    cue: str
    target: str


@dataclass(frozen=True)
class PassageCase:
    document_index: int
    text: str
    copying: Quotation
    lookups: list[Quotation]


@dataclass(frozen=True)
class PairCase:
    source: str
    reference: str


@dataclass(frozen=True)
class AcceptanceCases:
    passages: list[PassageCase]
    pairs: list[PairCase]
    # In bytes, since a token limit would allow a larger vocabulary a longer summary.
    max_summary_bytes: int
    max_pair_summary_bytes: int

    @property
    def document_count(self) -> int:
        return len({passage.document_index for passage in self.passages})


def get_passage_tokens(base: ModelTokenizer) -> int:
    """Return the passage length that leaves room in the context for an instruction and an answer."""
    return min(PASSAGE_TOKENS, get_context_length(base) // 3)


def get_context_length(base: ModelTokenizer) -> int:
    return base.files.get_config_value("max_position_embeddings") or 2048


def build_cases(
    base: ModelTokenizer, documents: Sequence[str], passage_count: int, pairs: Sequence[Pair] = ()
) -> AcceptanceCases:
    """Take up to `passage_count` passages round-robin from `documents`, and as many of `pairs`."""
    passage_tokens = get_passage_tokens(base)
    texts = (
        (index, passage.prefix + passage.continuation)
        for index, passage, _ in iter_document_passages(base, documents, passage_tokens)
    )
    built = (_build_passage_case(base, index, text) for index, text in texts)
    passages = list(islice(filter(None, built), passage_count))
    sample = [passage.text for passage in passages]
    bytes_per_token = len("".join(sample).encode()) / sum(map(len, base.encode(sample))) if sample else 4
    max_summary_bytes = round(_SUMMARY_LENGTH_RATIO * passage_tokens * bytes_per_token)
    pair_cases = _build_pair_cases(base, pairs, passage_count)
    reference_bytes = statistics.median([len(pair.reference.encode()) for pair in pair_cases] or [0])
    return AcceptanceCases(
        passages, pair_cases, max_summary_bytes, min(round(1.5 * reference_bytes), 2 * max_summary_bytes)
    )


def _build_passage_case(base: ModelTokenizer, document_index: int, text: str) -> PassageCase | None:
    words, rng = WORD_PATTERN.findall(text), random.Random(text)
    if len(words) < _MIN_PASSAGE_WORDS:
        return None
    start = rng.randint(_CUE_WORDS, len(words) // 2)
    cue, target = words[start - _CUE_WORDS : start], words[start : start + len(words) // 2]
    copying = Quotation("".join(cue).lstrip(), "".join(target))
    return PassageCase(document_index, text, copying, _select_lookups(base, text, rng))


def _select_lookups(base: ModelTokenizer, text: str, rng: random.Random) -> list[Quotation]:
    """Select numbers, those with a unit first, and the terms with the most base pieces, in equal parts if possible."""
    numbers, terms = list(_NUMBER.finditer(text)), list(_TERM.finditer(text))
    rng.shuffle(numbers)
    numbers.sort(key=lambda match: not match["unit"])
    piece_counts = map(len, base.encode([f" {match[0]}" for match in terms]))
    ranked_terms = sorted(zip(piece_counts, terms, strict=True), key=lambda item: -item[0])
    terms = [match for piece_count, match in ranked_terms if piece_count >= _MIN_TERM_PIECES]
    candidates = [
        (rank, lookup)
        for matches in (numbers, terms)
        for rank, lookup in enumerate(filter(None, (_build_lookup(text, match) for match in matches)))
    ]
    lookups = {lookup.target.strip(): lookup for _, lookup in sorted(candidates, key=lambda item: item[0])}
    return list(lookups.values())[:_LOOKUPS_PER_PASSAGE]


def _build_lookup(text: str, value: regex.Match[str]) -> Quotation | None:
    """Return None unless the words before `value` identify it without containing it."""
    preceding = text[: value.start()].rstrip()
    words = WORD_PATTERN.findall(preceding)[-_CUE_WORDS:]
    cue = "".join(words).lstrip()
    if len(words) < _CUE_WORDS or text.count(cue) > 1 or value[0] in cue:
        return None
    return Quotation(cue, text[len(preceding) : value.end()])


def _build_pair_cases(base: ModelTokenizer, pairs: Sequence[Pair], pair_count: int) -> list[PairCase]:
    max_tokens, cases = min(_MAX_PAIR_SOURCE_TOKENS, get_context_length(base) // 3), []
    for pair in random.Random(0).sample(list(pairs), min(pair_count, len(pairs))):
        source = "\n\n".join(filter(None, (pair.get("query"), pair["source"])))
        first_passages = split_passages(base, [source], max_tokens, 1)
        cases += [PairCase(passage.prefix + passage.continuation, pair["summary"]) for passage in first_passages]
    return cases
