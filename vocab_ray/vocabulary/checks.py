"""The tokenizer invariants. They are checked on two loaded tokenizers, so any tool may have made the adapted one."""

import operator
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from vocab_ray.storage.base_record import BaseRecord, list_omitted_files
from vocab_ray.storage.model_files import LABELS_DIRECTORY, ModelFiles
from vocab_ray.vocabulary.edit import DEAD_REASONS, VocabularyEdit
from vocab_ray.vocabulary.formats import find_disagreeing_files
from vocab_ray.vocabulary.slots import find_unreachable_ids
from vocab_ray.vocabulary.tokenizer import ModelTokenizer, encode_texts

_MAX_COMPARED_DOCUMENTS = 200
_EDGE_CASE_TEXTS = [
    "",
    " ",
    "  two spaces\tand a tab\r\n\r\nthen lines \n ",
    "It's 2.5 mg/kg (i.v.), she'd said: “no”—twice…",
    "naïve cafe\u0301\u00a0 Ångström ﬁ ß İ",
    "患者は発熱した。 Пациент поступил. المريض ຄົນເຈັບ রোগী 👩🏽‍⚕️",
    "\x00\x1f\x7f\u200b\ufeff\U0010ffff",
]


@dataclass(frozen=True)
class InvariantCheck:
    promise: int
    claim: str
    exceptions: int
    out_of: int
    # If False, violations are counted and the check still passes. The field names are stored JSON keys.
    is_claimed: bool = True

    @property
    def passed(self) -> bool:
        return not (self.exceptions and self.is_claimed)


def generate_test_texts(base: ModelTokenizer, adapted: ModelTokenizer, new_ids: Sequence[int]) -> list[str]:
    """Generate edge cases and random sequences of base and new tokens, which exercise the edit more than a corpus."""
    rng = random.Random(0)

    def sample_token() -> bytes:
        if new_ids and rng.random() < 0.4:
            return adapted.token_bytes[rng.choice(new_ids)]
        index = rng.randrange(rng.choice([min(1000, len(base.tokens)), len(base.tokens)]))
        return b" " if index in base.added_ids or rng.random() < 0.05 else base.token_bytes[index]

    return _EDGE_CASE_TEXTS + [b"".join(sample_token() for _ in range(12)).decode(errors="ignore") for _ in range(500)]


class TokenizerComparison:
    def __init__(
        self,
        base: ModelTokenizer,
        adapted: ModelTokenizer,
        edit: VocabularyEdit | None,
        documents: Sequence[str] = (),
        confirm_dead: Callable[[list[int]], list[int]] = lambda ids: [],
    ) -> None:
        self._base, self._adapted, self._edit = base, adapted, edit
        self._confirm_dead = confirm_dead
        self._document_count = len(documents)
        # Encoding releases the GIL, so the documents are encoded while this thread loads and indexes `adapted`.
        with ThreadPoolExecutor(1) as pool:
            base_encodings = pool.submit(encode_texts, base.backend, documents)
            adapted_encodings = pool.submit(encode_texts, adapted.backend, documents)
            pairs = enumerate(zip_longest(adapted.tokens, base.tokens))
            self._new_ids = [index for index, (new, old) in pairs if new and new != old]
            self._retired = {base.token_to_id[token] for token in base.token_to_id.keys() - adapted.token_to_id.keys()}
            test_texts = generate_test_texts(base, adapted, self._new_ids)
        self._is_strict = edit.is_strict if edit else not base.is_unigram
        self.texts = [*documents, *test_texts]
        self.base_encodings = base_encodings.result() + base.encode(test_texts)
        self.adapted_encodings = adapted_encodings.result() + adapted.encode(test_texts)

    def run_checks(self) -> list[InvariantCheck]:
        groups = self._check_edit, self._check_unchanged, self._check_unigram, self._check_new, self._check_lengths
        return [check for run_group in (*groups, self._check_labels, self._check_files) for check in run_group()]

    def _check_labels(self) -> Iterator[InvariantCheck]:
        if not (self._edit and self._edit.is_read_only):
            return
        files, mismatches = ModelFiles.from_directory(self._adapted.files.directory / LABELS_DIRECTORY), len(self.texts)
        if files.has_tokenizer:
            labels = ModelTokenizer.from_file(files)
            expected = map(self._edit.to_output_ids, self.adapted_encodings)
            mismatches = sum(map(operator.ne, labels.encode(self.texts), expected))
            mismatches += labels.start_ids != self._adapted.start_ids
        claim = f"The tokenizer in {LABELS_DIRECTORY}/ gives the ids that the model generates"
        # With a unigram model, or a retired token that a piece is merged from, the two can segment a word differently.
        yield InvariantCheck(1, claim, mismatches, len(self.texts), self._is_strict or not files.has_tokenizer)

    def _check_edit(self) -> Iterator[InvariantCheck]:
        if edit := self._edit:
            mismatches = sum(self._adapted.token_to_id.get(row.token) != row.id for row in edit.rows)
            mismatches += edit.pre_tokenizer not in (None, self._adapted.spec["pre_tokenizer"])
            yield InvariantCheck(1, "The tokenizer loads as it was edited", mismatches, len(edit.rows) + 1)

    def _check_unchanged(self) -> Iterator[InvariantCheck]:
        base, adapted = self._base, self._adapted
        # Decoding is slow, and the generated texts cover the edit better than more documents would.
        indices = [*range(min(self._document_count, 20)), *range(self._document_count, len(self.texts))]
        decoded = (
            tokenizer.backend.decode_batch([ids[index] for index in indices], skip_special_tokens=False)
            for tokenizer, ids in ((base, self.base_encodings), (adapted, self.adapted_encodings))
        )
        # A listed word may add a character that the base decoded as unknown. Texts that contain one are exempt.
        unknown_id, unigram_ids = base.spec["model"].get("unk_id"), self._new_ids if base.is_unigram else []
        new_character_ids = {i for i in unigram_ids if unknown_id in base.tokenize_entry(adapted.tokens[i])}
        has_new_character = (not new_character_ids.isdisjoint(self.adapted_encodings[index]) for index in indices)
        cases = zip(*decoded, has_new_character, strict=True)
        mismatches = sum(old != new and not is_exempt for old, new, is_exempt in cases)
        yield InvariantCheck(2, "Text decodes as before", mismatches, len(indices))
        moved_count = sum(base.tokens[i] in adapted.token_to_id for i in self._new_ids if i < len(base.tokens))
        moved_count += sum(token in adapted.token_to_id for token in base.tokens[len(adapted.tokens) :])
        moved_count += len(base.added_ids & self._retired - base.placeholder_ids)
        yield InvariantCheck(2, "No special or kept id moved", moved_count, len(base.tokens))
        old, new = base.get_special_token_config(), adapted.get_special_token_config()
        changed_count = sum(old[key] != new[key] for key in old)
        yield InvariantCheck(2, "BOS, EOS and chat template are unchanged", changed_count, len(old))

    def _check_unigram(self) -> Iterator[InvariantCheck]:
        base, adapted = self._base, self._adapted
        if not (base.is_unigram and adapted.is_unigram):
            return
        characters = {character for index in self._retired for character in base.tokens[index]}
        unknown_count = len(characters - adapted.token_to_id.keys())
        yield InvariantCheck(2, "No character became unknown", unknown_count, len(characters))

    @cached_property
    def _is_disagreeing(self) -> dict[str, bool]:
        texts = self.texts[: min(self._document_count, _MAX_COMPARED_DOCUMENTS)] + self.texts[self._document_count :]
        return find_disagreeing_files(self._base, self._adapted, self._edit, texts)

    def remove_disagreeing_files(self) -> None:
        """Delete each tokenizer file that gives other ids than tokenizer.json, and record that."""
        directory = self._adapted.files.directory
        if names := [name for name, is_disagreeing in self._is_disagreeing.items() if is_disagreeing]:
            for name in names:
                (directory / name).unlink()
                del self._is_disagreeing[name]
            BaseRecord.create(self._base.files, directory).save(directory)

    def _check_files(self) -> Iterator[InvariantCheck]:
        base_files, directory = self._base.files, self._adapted.files.directory
        for name, is_disagreeing in self._is_disagreeing.items():
            yield InvariantCheck(1, f"{name} agrees with tokenizer.json", int(is_disagreeing), 1)
        if record := BaseRecord.load(directory):
            lost_count = len(set(list_omitted_files(base_files, directory)).difference(record.omitted_files))
            yield InvariantCheck(2, "Each tokenizer file is kept or recorded as omitted", int(lost_count > 0), 1)
            if record.revision and base_files.revision:
                is_other = record.revision != base_files.revision
                yield InvariantCheck(2, "The base has the recorded revision", int(is_other), 1)

    def _check_new(self) -> Iterator[InvariantCheck]:
        adapted = self._adapted
        new_ids = [index for index in self._new_ids if index not in adapted.added_ids]
        unreachable = set(adapted.find_round_trip_failures([i for i in new_ids if adapted.decode_token(i)]))
        with nullcontext() if adapted.is_unigram else adapted.disable_whole_word_lookup():
            unreachable.update(index for index in new_ids if adapted.tokenize_entry(adapted.tokens[index]) != (index,))
        yield InvariantCheck(3, "Every new token can be produced", len(unreachable), len(new_ids), self._is_strict)
        # Loading rejects a merge of unknown tokens, but accepts one whose half no merge produces, which never applies.
        merges = adapted.spec["model"].get("merges", [])
        if unbuilt := {adapted.tokens[index] for index in unreachable if len(adapted.tokens[index]) > 1}:
            unbuilt -= {left + right for left, right in merges}
        dangling_count = sum(left in unbuilt or right in unbuilt for left, right in merges) if unbuilt else 0
        yield InvariantCheck(3, "No merge dangles", dangling_count, len(merges))
        yield InvariantCheck(3, "The vocabulary did not shrink", len(adapted.tokens) < len(self._base.tokens), 1)

    def _check_lengths(self) -> Iterator[InvariantCheck]:
        retired, is_strict = self._retired, self._is_strict
        if self._edit is None:
            dead_ids = {*find_unreachable_ids(self._base, retired), *self._base.unused_ids}
            dead_ids.update(self._confirm_dead(sorted(retired - dead_ids)))
        else:
            dead_ids = {row.id for row in self._edit.rows if row.reason in DEAD_REASONS}
        yield InvariantCheck(4, "Only dead tokens were retired", len(retired - dead_ids), len(retired), is_strict)
        pairs = zip(self.base_encodings, self.adapted_encodings, strict=True)
        longer_count = sum(len(new) > len(old) and dead_ids.isdisjoint(old) for old, new in pairs)
        yield InvariantCheck(4, "No text gets longer without a dead token", longer_count, len(self.texts), is_strict)
        if documents := self.base_encodings[: self._document_count]:
            affected_count = sum(not retired.isdisjoint(ids) for ids in documents)
            yield InvariantCheck(4, "The corpus holds no retired token", affected_count, len(documents), is_strict)
