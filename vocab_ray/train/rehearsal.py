"""Rehearsal text against forgetting. The base model generates it, because the package ships none."""

from itertools import cycle, islice, product
from random import Random
from typing import Any

from vocab_ray.model.sampling import encode_chat_prompt, generate_continuations
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_SAMPLE_TOKENS = 96
_OPENINGS = (
    "The",
    "In",
    "When",
    "I",
    "She",
    "It",
    "We",
    "After",
    "There",
    "He",
    "One",
    "But",
    "If",
    "As",
    "They",
    "You",
)
_INSTRUCTION_TEMPLATES = (
    "Explain {} in two sentences.",
    "Give me one practical tip about {}.",
    "What is a common mistake people make with {}? Be brief.",
    "Suggest a title for an article on {}.",
    "Describe {} to a child in a few words.",
    "Write a two-line poem about {}.",
    "Is {} hard to learn? Keep it short.",
    "Write a one-line advertisement for a course on {}.",
)
_TOPICS = (
    "baking bread", "chess", "saving money", "photography", "learning a language", "sailing", "writing software",
    "public speaking", "astronomy", "keeping bees", "running a shop", "map reading", "playing the piano", "recycling",
    "algebra", "train travel",
)  # fmt: skip


def sample_prose(model: Any, tokenizer: ModelTokenizer, token_count: int, seed: int) -> list[str]:
    prompts = [tokenizer.start_ids + ids for ids in tokenizer.encode(_OPENINGS)]
    prompts = list(islice(cycle(prompts), -(-token_count // _SAMPLE_TOKENS)))
    continuations = generate_continuations(model, tokenizer, prompts, [_SAMPLE_TOKENS] * len(prompts), seed=seed)
    return tokenizer.backend.decode_batch(
        [prompt + continuation for prompt, continuation in zip(prompts, continuations, strict=True)]
    )


def sample_conversations(model: Any, tokenizer: ModelTokenizer, token_count: int, seed: int) -> list[str]:
    """Return conversations in the model's chat template, with their special tokens."""
    requests = [template.format(topic) for template, topic in product(_INSTRUCTION_TEMPLATES, _TOPICS)]
    Random(seed).shuffle(requests)
    prompts = [
        encode_chat_prompt(tokenizer, request) for request in islice(cycle(requests), -(-token_count // _SAMPLE_TOKENS))
    ]
    continuations = generate_continuations(model, tokenizer, prompts, [_SAMPLE_TOKENS] * len(prompts), seed=seed)
    turns = [prompt + continuation for prompt, continuation in zip(prompts, continuations, strict=True)]
    return tokenizer.backend.decode_batch(turns, skip_special_tokens=False)
