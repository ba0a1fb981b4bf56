"""The Modelfile for Ollama, which cannot run a Jinja chat template."""

import jinja2
import orjson

from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_CONTENT = "\ufdd0"  # a noncharacter, which no template contains
_GO_TEMPLATE = (
    "{{ if .System }}{{ %s }}{{ .System }}{{ %s }}{{ else }}{{ %s }}{{ end }}"
    "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}{{ %s }}{{ else }}{{ %s }}{{ end }}'
    '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}{{ %s }}{{ end }}'
    "{{ end }}{{ end }}"
)


def render_modelfile(model_file: str, tokenizer: ModelTokenizer) -> str:
    template = _convert_chat_template(tokenizer) if tokenizer.is_chat else "{{ .Prompt }}"
    lines = [f"FROM ./{model_file}", *([f'TEMPLATE """{template}"""'] if template else [])]
    # Ollama's default penalty of 1.1 discourages copying from the prompt.
    penalty = tokenizer.files.read_config_file("generation_config.json").get("repetition_penalty", 1)
    return "\n".join([*lines, f"PARAMETER repeat_penalty {penalty}", ""])


def _render_delimiters(tokenizer: ModelTokenizer, *roles: str) -> list[str]:
    """Return the texts around the contents of a conversation, without the BOS token, which Ollama adds."""
    messages = [{"role": role, "content": _CONTENT} for role in roles]
    prompt = tokenizer.hf_tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return prompt.removeprefix(tokenizer.join_tokens(tokenizer.start_ids)).split(_CONTENT)


def _convert_chat_template(tokenizer: ModelTokenizer) -> str | None:
    """Return the Go template for alternating turns, or None if the chat template depends on more than their roles."""
    try:
        first, to_assistant, to_user, last = _render_delimiters(tokenizer, "user", "assistant", "user")
    except (jinja2.TemplateError, ValueError):
        return None
    try:
        before_system, after_system, _ = _render_delimiters(tokenizer, "system", "user")
    except (jinja2.TemplateError, ValueError):  # it has no system role, or puts that message elsewhere
        before_system, after_system = first, "\n\n"
    delimiters = (before_system, after_system, first, last, to_assistant, to_user)
    return _GO_TEMPLATE % tuple(orjson.dumps(text).decode() for text in delimiters)  # JSON strings are Go literals
