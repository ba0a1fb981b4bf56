"""The prompts and answers that distillation trains on, built from passages of the corpus.

The teacher supplies the targets, so an answer only has to be text that the model might plausibly generate. Answers that
quote the passage cost nothing to produce, and they train what merging tokens breaks first: finding and copying text.
"""

import re
from dataclasses import dataclass

import numpy as np

from vocab_ray.data.corpus import Corpus
from vocab_ray.model.sampling import encode_prompts
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_INSTRUCTIONS = (
    "Summarize this.",
    "Give a short summary of the main facts.",
    "State the key points in two sentences.",
    "What is this about?",
    "What happened, and in what order?",
    "List the important details.",
    "List every number here and say what it refers to.",
    "Explain this in plain words.",
    "Rewrite this more concisely.",
    "Write a title for this.",
    "What was the outcome?",
    "Write one question about this and answer it.",
    "Which technical terms appear here?",
    "Turn this into brief notes.",
)
_PLAIN_LABELS = ("\n\nSummary:", "\n\nIn short:", "\n\nKey points:\n-", "\n\nQuestion:", "\n\nTo sum up,", "")
_COPY_INSTRUCTIONS = ("Copy this out word for word.", "Reproduce this without changes.", "Type this up as it stands.")
_EXCERPT_INSTRUCTIONS = ("Give some exact excerpts.", "Pick out the key phrases verbatim.", "List quotations from it.")
_MAX_CHARACTER_BYTES = 4
_SENTENCE_END = re.compile(r"(?<=[.!?。])\s+")
_EXCERPT_WORD_COUNTS = (5, 16)
_QUOTING_PROBABILITIES = (0.6, 0.2, 0.2)  # of a long span, some sentences and short excerpts


@dataclass(frozen=True)
class TaskExample:
    prompt: str
    answer: str
    is_complete: bool = False  # whether the end token follows the answer
    is_quotation: bool = False  # whether the answer is the only correct continuation of its first words


def get_available_length(tokenizer: ModelTokenizer, sequence_length: int) -> int:
    """Return the tokens of a sequence that the chat template and an instruction leave for a passage and its answer."""
    overhead = len(encode_prompts(tokenizer, [_INSTRUCTIONS[1] * tokenizer.is_chat])[0])
    return max(sequence_length - overhead, sequence_length // 4)


def sample_passages(corpus: Corpus, byte_count: int, byte_limits: np.ndarray, rng: np.random.Generator) -> list[str]:
    """Cut training documents at spaces into passages of random lengths between `byte_limits`, in random order."""
    passages = []
    for table in corpus.sample_training_documents(byte_count, int(rng.integers(2**31))):
        for text in map(str.encode, table["text"].to_pylist()):
            start = 0
            while start < len(text):
                limit = start + int(rng.uniform(*byte_limits)) + _MAX_CHARACTER_BYTES
                end = space if limit < len(text) and (space := text.rfind(b" ", start + 1, limit)) > 0 else limit
                passages.append(text[start:end].decode(errors="ignore").strip())
                start = end
    return [passages[index] for index in rng.permutation(len(passages)) if passages[index]]


def _choose[Item](items: tuple[Item, ...], rng: np.random.Generator) -> Item:
    return items[rng.integers(len(items))]


def _add_instruction(passage: str, instruction: str, rng: np.random.Generator) -> str:
    return f"{instruction}\n\n{passage}" if rng.random() < 0.5 else f"{passage}\n\n{instruction}"


def build_task_prompt(passage: str, rng: np.random.Generator, *, is_chat: bool) -> str:
    """Return a prompt about `passage` for the base model to answer."""
    if is_chat:
        return _add_instruction(passage, _choose(_INSTRUCTIONS, rng), rng)
    return passage + _choose(_PLAIN_LABELS, rng)


def build_quoting_example(passage: str, rng: np.random.Generator, *, is_chat: bool) -> TaskExample:
    """Return an example whose answer is a long span, some sentences or many short excerpts of `passage`."""
    words, kind = passage.split(" "), int(rng.choice(3, p=_QUOTING_PROBABILITIES))
    instructions: tuple[str, ...]
    if kind == 0:
        start = int(rng.integers(len(words) // 3 + 1)) * (rng.random() < 0.5)
        instructions, answer = _COPY_INSTRUCTIONS, " ".join(words[start:])
        if start:
            instructions = tuple(f"{text} Begin with: {' '.join(words[start : start + 3])}" for text in instructions)
    elif kind == 1:
        instructions, sentences = _INSTRUCTIONS[:3], _SENTENCE_END.split(passage)
        indices = np.sort(rng.choice(len(sentences), -(-len(sentences) * 2 // 3), replace=False))
        answer = " ".join(sentences[index] for index in indices)
    else:
        instructions, ends = _EXCERPT_INSTRUCTIONS, np.cumsum(rng.integers(*_EXCERPT_WORD_COUNTS, len(words)))
        excerpts = [" ".join(part) for part in np.split(np.array(words, object), ends[ends < len(words)])]
        answer = "\n".join(excerpts[index] for index in rng.permutation(len(excerpts)))
    if is_chat:
        prompt = _add_instruction(passage, _choose(instructions, rng), rng)
    else:
        # The instruction must be explicit, or the model learns to repeat any text that it is given.
        prompt, answer = f"{passage}\n\n{_choose(instructions, rng)}\nAnswer:", " " + answer
    return TaskExample(prompt, answer, is_quotation=kind == 0)
