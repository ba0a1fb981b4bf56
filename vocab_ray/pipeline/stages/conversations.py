"""Encoding a corpus's conversations as training examples for `adapt`."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import jinja2

from vocab_ray.data.conversations import Message
from vocab_ray.data.corpus import Corpus
from vocab_ray.generation.chat_format import make_text_escaper, render_chat_template, render_plain_format
from vocab_ray.generation.engines.interface import Conversation
from vocab_ray.progress import log_progress
from vocab_ray.train.packing import Example
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

# A noncharacter on both sides of each answer locates it in the rendered text. Rendering prefixes of the conversation
# would not: some templates format the last turn differently from earlier ones.
_MARKER = "\ufdd3"


def has_conversation_examples(corpus: Corpus, tokenizer: ModelTokenizer) -> bool:
    """An encoder-decoder is trained by span corruption, so it reads a conversation as a plain document."""
    return bool(corpus.conversations) and not tokenizer.files.is_encoder_decoder


def sample_conversation_examples(
    corpus: Corpus, tokenizer: ModelTokenizer, byte_count: int, seed: int
) -> Iterator[Example]:
    """Yield the untruncated conversations among `corpus.sample_training_index(byte_count, seed)`."""
    if not has_conversation_examples(corpus, tokenizer):
        return
    escape, is_chat, has_logged = make_text_escaper([tokenizer]), tokenizer.is_chat, False
    for messages in corpus.sample_training_conversations(byte_count, seed):
        marked = _mark_answers(messages, escape)
        text = _render_with_markers(tokenizer, marked) if is_chat else None
        if text:
            yield _encode_marked_text(tokenizer, text, [], tokenizer.end_of_turn_id)
            continue
        if is_chat and not has_logged:
            log_progress("The chat template rejects the roles of some conversations, so those get the plain format")
            has_logged = True
        text = render_plain_format(marked, add_generation_prompt=False)
        yield _encode_marked_text(tokenizer, text, tokenizer.start_ids, tokenizer.hf_tokenizer.eos_token_id)


def _mark_answers(messages: Sequence[Message], escape: Callable[[str], str]) -> Conversation:
    """Return the messages up to the last answer."""
    message_count = max(number for number, message in enumerate(messages, 1) if message.is_answer)
    marked = []
    for message in messages[:message_count]:
        content, marker = escape(message.content.replace(_MARKER, "\ufffd")), _MARKER * message.is_answer
        marked.append({"role": message.role, "content": marker + content + marker})
    return marked


def _render_with_markers(tokenizer: ModelTokenizer, marked: Conversation) -> str | None:
    """Return None if the chat template rejects the conversation, or omits its answers."""
    try:
        text = render_chat_template(tokenizer, marked, add_generation_prompt=False)
    except jinja2.TemplateError:
        return None
    return text if text.count(_MARKER) >= 2 else None


def _encode_marked_text(tokenizer: ModelTokenizer, text: str, start_ids: list[int], end_id: int | None) -> Example:
    segments = text.split(_MARKER)
    boundaries = list(accumulate(map(len, segments)))
    tokenizer.backend.encode_special_tokens = False  # those in the messages are escaped
    try:
        encoding = tokenizer.backend.encode("".join(segments), add_special_tokens=False)
    finally:
        tokenizer.backend.encode_special_tokens = True
    ids, (starts, ends) = encoding.ids, zip(*encoding.offsets, strict=True)
    is_answer, end = [False] * len(ids), 0
    end_pattern = re.compile("(?!)" if end_id is None else rf"\s*{re.escape(tokenizer.tokens[end_id])}")
    for answer_start, answer_end, suffix in zip(boundaries[::2], boundaries[1::2], segments[2::2], strict=False):
        turn_end = answer_end + (match.end() if (match := end_pattern.match(suffix)) else 0)
        start, end = max(bisect_right(ends, answer_start), 1), bisect_left(starts, turn_end)
        is_answer[start:end] = [True] * (end - start)
    end_ids = [] if end_id in (None, ids[end - 1]) else [end_id]
    return Example(start_ids + ids[:end] + end_ids, [False] * len(start_ids) + is_answer[:end] + [True] * len(end_ids))
