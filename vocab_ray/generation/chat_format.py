"""Rendering a conversation as text: in the model's chat template, or in a plain format for a model without one."""

import re
from collections.abc import Callable, Sequence

import jinja2

from vocab_ray.generation.engines.interface import Conversation
from vocab_ray.vocabulary.tokenizer import ModelTokenizer


def make_text_escaper(tokenizers: Sequence[ModelTokenizer]) -> Callable[[str], str]:
    """Return a function that inserts a zero-width space into control tokens, so a document cannot end its turn."""
    added_tokens = (
        token for tokenizer in tokenizers for token in tokenizer.backend.get_added_tokens_decoder().values()
    )
    control_tokens = {token.content for token in added_tokens if token.special or token.content.startswith("<")}
    pattern = re.compile("|".join(re.escape(text) for text in sorted(control_tokens) if len(text) > 1) or "(?!)")
    return lambda text: pattern.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)


def render_chat_template(tokenizer: ModelTokenizer, messages: Conversation, *, add_generation_prompt: bool) -> str:
    """Render `messages`. If the template rejects the system role, the system prompt starts the first user message."""
    try:
        return tokenizer.hf_tokenizer.apply_chat_template(
            messages, add_generation_prompt=add_generation_prompt, tokenize=False, enable_thinking=False
        )
    except jinja2.TemplateError:
        if [message["role"] for message in messages[:2]] != ["system", "user"]:
            raise
    merged = {"role": "user", "content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}
    return render_chat_template(tokenizer, [merged, *messages[2:]], add_generation_prompt=add_generation_prompt)


def render_plain_format(messages: Conversation, *, add_generation_prompt: bool) -> str:
    # No phrase token spans a newline, so a prompt ends at a token boundary in every vocabulary.
    blocks = [f"{message['role'].capitalize()}:\n{message['content']}" for message in messages]
    return "\n\n".join(blocks + ["Assistant:\n"] * add_generation_prompt)
