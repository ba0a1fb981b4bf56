"""The stage that packs distillation's examples into sequences of one vocabulary's token ids, in training order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np

from vocab_ray.data.corpus import Corpus
from vocab_ray.model.sampling import encode_prompts
from vocab_ray.pipeline.stages.base import Placement, Stage, load_tokenizer
from vocab_ray.pipeline.stages.conversations import sample_conversation_examples
from vocab_ray.pipeline.stages.dataset import TOKEN_COUNTS_FILE, save_dataset
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.storage.stage_cache import StageOutput
from vocab_ray.train.packing import Example, pack_examples
from vocab_ray.train.sampling import compute_pool_tokens, rank_by_token_coverage
from vocab_ray.train.tasks import TaskExample, build_quoting_example, get_available_length, sample_passages
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

# Fractions of the training tokens that are not rehearsal. Quoting examples take the rest.
ANSWER_FRACTION = 0.35  # for prompts that the base answered
_CONVERSATION_FRACTION = 0.3  # for the corpus's own conversations, if it has any
_MAX_PROMPT_FRACTION = 0.7  # of the sequence length
# The range of a passage's length, as a fraction of the available length. A quoting example holds its passage twice.
_PASSAGE_FRACTIONS = (0.15, 0.5)


@dataclass(frozen=True, kw_only=True)
class DistillationDatasetStage(Stage):
    corpus: Corpus
    vocabulary: StageOutput
    is_read_only: bool
    answers: StageOutput
    bytes_per_token: float  # with the base tokenizer
    token_count: int
    round_index: int
    sequence_length: int
    global_batch_size: int
    rehearsal_texts: dict[str, list[str]]
    rehearsal_fraction: float
    seed: int

    def get_placement(self) -> Placement:
        return "cpu"

    def run(self, output_directory: Path) -> None:
        tokenizer = load_tokenizer(ModelFiles.from_directory(self.vocabulary.directory))
        edit, rng = VocabularyEdit.load(self.vocabulary.directory), np.random.default_rng([self.seed, self.round_index])
        pool_bytes = int(compute_pool_tokens(max(self.token_count, self.sequence_length)) * self.bytes_per_token)
        available_bytes = get_available_length(tokenizer, self.sequence_length) * self.bytes_per_token
        passages = sample_passages(self.corpus, pool_bytes, available_bytes * np.array(_PASSAGE_FRACTIONS), rng)
        passage_ids, offsets = tokenizer.encode_fragments(passages)
        ranking = rank_by_token_coverage(np.split(passage_ids, offsets[1:-1]), edit.ids)
        quoting = (build_quoting_example(passages[index], rng, is_chat=tokenizer.is_chat) for index in cycle(ranking))
        answered = _shuffle([TaskExample(**fields) for fields in self.answers.read_result()], rng)
        conversations = sample_conversation_examples(self.corpus, tokenizer, pool_bytes, self.seed + self.round_index)

        domain_tokens = (1 - self.rehearsal_fraction) * self.token_count
        examples: list[Example] = []
        for source, token_count in (
            (_shuffle(self._build_rehearsal_examples(tokenizer, rng), rng), self.token_count - domain_tokens),
            ([_encode_example(tokenizer, example) for example in answered], ANSWER_FRACTION * domain_tokens),
            (
                (self._shorten_prompt(each, edit) for each in conversations),
                _CONVERSATION_FRACTION * domain_tokens,
            ),
        ):
            examples += self._take_examples(cycle(source), token_count, edit)
        remaining = max(self.token_count - sum(len(example.ids) for example in examples), self.sequence_length)
        examples += self._take_examples((_encode_example(tokenizer, example) for example in quoting), remaining, edit)

        sequence_count = self.token_count // (self.sequence_length * self.global_batch_size) * self.global_batch_size
        sequences = pack_examples(_shuffle(examples, rng), self.sequence_length, sequence_count)
        save_dataset(sequences, len(sequences) * self.sequence_length, tokenizer, output_directory)
        np.save(output_directory / TOKEN_COUNTS_FILE, np.bincount(passage_ids, minlength=edit.total_rows))

    def _take_examples(self, examples: Iterable[Example], token_count: float, edit: VocabularyEdit) -> list[Example]:
        taken = []
        for example in examples:
            if token_count <= 0:
                break
            taken.append(self._convert_example(example, edit))
            token_count -= max(len(taken[-1].ids), 1)
        return taken

    def _shorten_prompt(self, example: Example, edit: VocabularyEdit) -> Example:
        """Remove the middle of a long first prompt, so that its answer starts within a sequence."""
        prompt = example.ids[: example.is_answer.index(True)]
        excess = len(edit.expand_ids(prompt)) - _MAX_PROMPT_FRACTION * self.sequence_length
        removed_count = max(min(int(excess), len(prompt) - self.sequence_length // 4), 0)
        start = (len(prompt) - removed_count) // 2
        ids = example.ids[:start] + example.ids[start + removed_count :]
        return Example(ids, example.is_answer[removed_count:])

    def _convert_example(self, example: Example, edit: VocabularyEdit) -> Example:
        """Spell the answer as the model generates it, and cut the example to what the teacher reads in a sequence."""
        ids, flags, teacher_length = list[int](), list[bool](), 0
        for token_id, is_answer in zip(example.ids, example.is_answer, strict=True):
            pieces = edit.expand_ids([token_id])
            if (teacher_length := teacher_length + len(pieces)) > self.sequence_length:
                break
            ids += pieces if is_answer and self.is_read_only else [token_id]
            flags += [is_answer] * (len(ids) - len(flags))
        return Example(ids, flags, example.is_quotation)

    def _build_rehearsal_examples(self, tokenizer: ModelTokenizer, rng: np.random.Generator) -> list[Example]:
        """Treat a random prefix of each general text as the prompt."""
        prose = [tokenizer.start_ids + ids for ids in tokenizer.encode(self.rehearsal_texts["prose"])]
        documents = [ids for ids in prose + tokenizer.encode_with_special_tokens(self.rehearsal_texts["chat"]) if ids]
        prompt_lengths = [rng.integers(len(ids) // 2 + 1) for ids in documents]
        return [_join_example(ids[:n], ids[n:]) for ids, n in zip(documents, prompt_lengths, strict=True)]


def _shuffle[Item](items: Sequence[Item], rng: np.random.Generator) -> list[Item]:
    return [items[index] for index in rng.permutation(len(items)).tolist()]


def _join_example(prompt_ids: list[int], answer_ids: list[int], *, is_quotation: bool = False) -> Example:
    return Example(prompt_ids + answer_ids, [False] * len(prompt_ids) + [True] * len(answer_ids), is_quotation)


def _encode_example(tokenizer: ModelTokenizer, example: TaskExample) -> Example:
    end_id = tokenizer.end_of_turn_id if tokenizer.is_chat else tokenizer.hf_tokenizer.eos_token_id
    end_ids = [end_id] if example.is_complete and end_id is not None else []
    answer_ids = tokenizer.encode_fragments([example.answer])[0].tolist() + end_ids
    return _join_example(encode_prompts(tokenizer, [example.prompt])[0], answer_ids, is_quotation=example.is_quotation)
