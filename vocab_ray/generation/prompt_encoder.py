"""One model's prompt encoding: token ids, context length and chat format."""

from collections import defaultdict
from functools import cached_property

import jinja2

from vocab_ray.errors import VocabRayError, translate_errors
from vocab_ray.generation.chat_format import render_chat_template
from vocab_ray.generation.engines.interface import EncodedPrompt, Prompt
from vocab_ray.generation.prompt_format import StoredPromptFormat
from vocab_ray.storage.model_files import T5_CONTEXT_LENGTH, ModelFiles
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_MAX_DEFAULT_CONTEXT = 32_768
_MAX_CHARACTERS_PER_TOKEN = 32
_MAX_ALLOWED_IDS = 1024  # vLLM's limit
_MAX_TAIL_LENGTH = 8


class PromptEncoder:
    def __init__(self, files: ModelFiles, chat: bool | None = None, context_length: int | None = None) -> None:
        """Load the tokenizer. `chat` and `context_length` default to the values used in fine-tuning."""
        if stored := StoredPromptFormat.load(files):
            chat, context_length = stored.chat if chat is None else chat, context_length or stored.context
        self.tokenizer = ModelTokenizer.from_pretrained(files)
        # Control tokens in user text are already escaped, so the remaining ones come from the template.
        self.tokenizer.backend.encode_special_tokens = False
        if chat and not self.tokenizer.hf_tokenizer.chat_template:
            raise VocabRayError(f"{files.name} has no chat template, so --chat cannot be used with it.")
        self.is_chat = self.tokenizer.is_chat if chat is None else chat
        self.end_ids = self.tokenizer.end_ids
        added_tokens = self.tokenizer.backend.get_added_tokens_decoder()
        self._special_ids = {token_id for token_id, token in added_tokens.items() if token.special}
        max_length = files.get_config_value("max_position_embeddings")
        if files.is_encoder_decoder:  # T5 has no position limit; the default is its pretraining length
            max_length = context_length or T5_CONTEXT_LENGTH
        if context_length and max_length and context_length > max_length:
            raise VocabRayError(f"--context is {context_length:,}, but the limit of {files.name} is {max_length:,}.")
        self.context_length: int = context_length or min(max_length or _MAX_DEFAULT_CONTEXT, _MAX_DEFAULT_CONTEXT)

    def get_token_bytes(self, token_id: int) -> bytes:
        is_textless = token_id >= len(self.tokenizer.tokens) or token_id in self._special_ids
        return b"" if is_textless else self.tokenizer.token_bytes[token_id]

    def fits_context(self, prompt: Prompt, answer_tokens: int) -> bool:
        return self.encode_if_fits(prompt, answer_tokens) is not None

    def encode_if_fits(self, prompt: Prompt, answer_tokens: int) -> list[int] | None:
        """Return the ids, or None if `answer_tokens` do not fit after them. A far too long text is not encoded."""
        capacity = self.context_length - answer_tokens
        if not isinstance(prompt, EncodedPrompt):
            texts = [prompt] if isinstance(prompt, str) else [turn["content"] for turn in prompt]
            if sum(map(len, texts)) > _MAX_CHARACTERS_PER_TOKEN * capacity:
                return None
        return ids if len(ids := self.encode(prompt)) <= capacity else None

    @cached_property
    def _edit(self) -> VocabularyEdit:
        return VocabularyEdit.load_or_empty(self.tokenizer)

    @cached_property
    def _extension_ids(self) -> dict[tuple[int, ...], list[int]]:
        """The new tokens that the model generates, by each proper prefix of their base pieces."""
        extension_ids = defaultdict(list)
        if not (self._edit.is_read_only or self.tokenizer.files.is_encoder_decoder):
            for row in self._edit.rows:
                for length in range(1, len(row.pieces)):
                    extension_ids[row.pieces[:length]].append(row.id)
        return dict(extension_ids)

    def list_healing_ids(self, tail_ids: list[int]) -> list[int]:
        """Return the tokens that may be generated in place of `tail_ids`: its first, and those that extend it all."""
        return [tail_ids[0], *self._extension_ids.get(tuple(self._edit.expand_ids(tail_ids)), ())][:_MAX_ALLOWED_IDS]

    def split_tail(self, ids: list[int]) -> EncodedPrompt:
        """Split off the longest suffix that a new token extends, for token healing.

        A model that writes ` of the` as one token has learned that ` the` never follows ` of`. A read-only model
        generates base tokens after any prompt, so it has no tail.
        """
        starts = range(max(len(ids) - _MAX_TAIL_LENGTH, 1), len(ids))
        start = next((start for start in starts if len(self.list_healing_ids(ids[start:])) > 1), len(ids))
        return EncodedPrompt(ids[:start], ids[start:])

    def encode_output(self, text: str) -> list[int]:
        """Return the ids with which the model generates `text`. They include no read-only token."""
        return self._edit.to_output_ids(self.tokenizer.encode([text])[0])

    def encode_answer(self, text: str) -> list[int]:
        """Return the ids with which the model generates `text`, followed by the end token."""
        end_id = self.tokenizer.end_of_turn_id if self.is_chat else None
        end_id = self.tokenizer.hf_tokenizer.eos_token_id if end_id is None else end_id
        return [*self.encode_output(text), end_id]

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, EncodedPrompt):
            return prompt.ids + prompt.tail_ids
        if isinstance(prompt, str):
            end_ids = [self.tokenizer.hf_tokenizer.eos_token_id] * self.tokenizer.files.is_encoder_decoder
            return self.tokenizer.start_ids + self.tokenizer.encode([prompt])[0] + end_ids
        with translate_errors("The model's chat template refuses the prompt", jinja2.TemplateError):
            text = render_chat_template(self.tokenizer, prompt, add_generation_prompt=True)
        return self.tokenizer.encode([text])[0]
