"""A model's tokenizer, with the derived tables that vocabulary editing needs."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from itertools import accumulate, batched, chain, pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import orjson
from tokenizers import AddedToken, Tokenizer, models

from vocab_ray.errors import VocabRayError, translate_errors
from vocab_ray.storage.base_files import TEMPLATE_FILES, copy_base_files, find_files
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.vocabulary.spiece import find_spiece, load_spiece_tokenizer
from vocab_ray.vocabulary.tekken import TEKKEN_FILE, load_tekken_tokenizer

TokenizerSpec = dict[str, Any]

GENERIC_TOKENIZER_CLASS = "PreTrainedTokenizerFast"
# Noncharacters, which Unicode reserves for a program's internal use.
_SEPARATOR = "\ufdd0\ufdd1\ufdd2"
_FRAGMENTS_PER_TEXT, _TEXTS_PER_CALL = 2048, 64
# Gemma's placeholders. Fine-tuned models assign the first hundred, as MedGemma does for its reasoning markers.
UNUSED_PREFIX = "<unused"
_UNUSED_TOKEN = re.compile(rf"{UNUSED_PREFIX}[1-9]\d{{2,}}>")
_EMPTY_MODEL = {"type": "BPE", "vocab": {}, "merges": []}

# Byte-level BPE writes printable bytes as themselves and the others as U+0100 onwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_CHARACTER_TO_BYTE = "".join(map(chr, [*range(256), *sorted(set(range(256)) - set(_PRINTABLE))]))


def flatten_components(component: TokenizerSpec | None) -> list[TokenizerSpec]:
    """Return the steps of a normalizer, pre-tokenizer or decoder, with nested sequences flattened."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    children = (child for key, value in component.items() if key != "type" for child in value)
    return [step for child in children for step in flatten_components(child)]


def _edits_text_ends(normalizer: TokenizerSpec) -> bool:
    # Transformers' conversion of a SentencePiece model doubles a leading space with an anchored pattern.
    is_anchored = normalizer.get("pattern", {}).get("Regex", "").startswith(r"\A")
    return is_anchored or normalizer["type"] in ("Prepend", "Strip")


def _translate_load_errors(files: ModelFiles) -> AbstractContextManager[None]:
    return translate_errors(f"The tokenizer of {files.name} does not load")


def load_auto_tokenizer(files: ModelFiles) -> Any:
    from transformers import AutoTokenizer

    with _translate_load_errors(files):
        if (files.directory / TEKKEN_FILE).exists():
            return load_tekken_tokenizer(files.directory)
        has_config = files.config or any(files.directory.glob("tokenizer*.json"))
        if not has_config and (spiece_path := find_spiece(files.directory)):
            return load_spiece_tokenizer(spiece_path)
        return AutoTokenizer.from_pretrained(files.directory, trust_remote_code=False)


def _can_skip_auto_tokenizer(files: ModelFiles) -> bool:
    """Check that AutoTokenizer would load tokenizer.json unchanged."""
    tokenizer_class = files.read_config_file("tokenizer_config.json").get("tokenizer_class")
    return (
        tokenizer_class in (GENERIC_TOKENIZER_CLASS, "TokenizersBackend")
        and files.config.get("model_type") in (None, "llama")
        and (files.directory / "tokenizer.json").exists()
        and not (files.directory / TEKKEN_FILE).exists()
    )


def build_backend(spec: TokenizerSpec) -> Tokenizer:
    """Build the tokenizer that `spec` describes. For BPE, this takes half the time of parsing the JSON again."""
    if spec["model"].get("type") != "BPE":
        return Tokenizer.from_buffer(orjson.dumps(spec))
    backend = Tokenizer.from_buffer(orjson.dumps(spec | {"model": _EMPTY_MODEL, "added_tokens": []}))
    options: dict[str, Any] = {
        key: value for key, value in spec["model"].items() if key != "type" and value is not None
    }
    options["merges"] = list(map(tuple, options["merges"]))
    backend.model = models.BPE(**options)
    # As in `Tokenizer.from_file`, the ids of added tokens follow from the model and not from `spec`.
    added_tokens = ({key: value for key, value in token.items() if key != "id"} for token in spec["added_tokens"])
    backend.add_tokens([AddedToken(**token) for token in added_tokens])
    return backend


def configure_backend(backend: Tokenizer) -> Tokenizer:
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True  # a special token's string in a document is ordinary text
    return backend


def encode_texts(backend: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    return [encoding.ids for encoding in backend.encode_batch_fast(list(texts), add_special_tokens=False)]


class ModelTokenizer:
    def __init__(self, files: ModelFiles, *, use_auto_tokenizer: bool) -> None:
        self.files = files
        self._uses_auto_tokenizer = use_auto_tokenizer
        if self._uses_auto_tokenizer:
            if not hasattr(self.hf_tokenizer, "backend_tokenizer"):
                class_name = type(self.hf_tokenizer).__name__
                raise VocabRayError(f"{files.name} uses {class_name}, which has no tokenizer.json form.")
            self.backend = configure_backend(self.hf_tokenizer.backend_tokenizer)

    @classmethod
    def from_pretrained(cls, files: ModelFiles) -> Self:
        """Load through AutoTokenizer, as the model's users do."""
        return cls(files, use_auto_tokenizer=True)

    @classmethod
    def from_file(cls, files: ModelFiles) -> Self:
        """Read tokenizer.json on first use, unless AutoTokenizer would change it: transformers is slow to import."""
        return cls(files, use_auto_tokenizer=not _can_skip_auto_tokenizer(files))

    @cached_property
    def hf_tokenizer(self) -> Any:
        return load_auto_tokenizer(self.files)

    @cached_property
    def backend(self) -> Tokenizer:
        with _translate_load_errors(self.files):
            return configure_backend(build_backend(self.spec))

    @cached_property
    def spec(self) -> TokenizerSpec:
        """The content of tokenizer.json, with each merge as a pair."""
        path = self.files.directory / "tokenizer.json"
        with _translate_load_errors(self.files):
            spec = orjson.loads(self.backend.to_str() if self._uses_auto_tokenizer else path.read_bytes())
            merges = spec["model"].get("merges")
        if merges and isinstance(merges[0], str):
            spec["model"]["merges"] = [merge.split(" ") for merge in merges]
        return spec

    @cached_property
    def is_byte_level(self) -> bool:
        return any(step["type"] == "ByteLevel" for step in flatten_components(self.spec["pre_tokenizer"]))

    @cached_property
    def is_unigram(self) -> bool:
        return type(self.backend.model).__name__ == "Unigram"

    @cached_property
    def scores(self) -> list[float]:
        """A unigram model's log probability of each id."""
        scores = [score for _, score in self.spec["model"]["vocab"]]
        return scores + [0.0] * (len(self.tokens) - len(scores))

    @property
    def supports_undertrained_detection(self) -> bool:
        """Whether the model is causal, which confirming under-trained tokens by prompting requires."""
        return not (self.is_unigram or self.files.is_encoder_decoder)

    def tokenize_entry(self, token: str) -> tuple[int, ...]:
        """Tokenize an entry of another vocabulary with the model alone, without normalizer or pre-tokenizer."""
        return tuple(part.id for part in self.backend.model.tokenize(token))

    def join_tokens(self, ids: Sequence[int]) -> str:
        return "".join([self.tokens[index] for index in ids])

    def validate_editable(self) -> None:
        model = self.spec["model"]
        kind = type(self.backend.model).__name__
        if kind == "BPE" and (model.get("end_of_word_suffix") or model.get("continuing_subword_prefix")):
            kind = "word-marking BPE"
        elif kind == "BPE" and not (self.is_byte_level or model.get("byte_fallback")):
            kind = "character BPE without byte fallback"
        if kind != "BPE" and not self.is_unigram:
            raise VocabRayError(
                f"{self.files.name} has a {kind} tokenizer; only byte-level BPE and SentencePiece can be adapted."
            )

    @cached_property
    def added_ids(self) -> frozenset[int]:
        return frozenset(token["id"] for token in self.spec["added_tokens"])

    @cached_property
    def placeholder_ids(self) -> frozenset[int]:
        """The added tokens that only reserve a row."""
        tokens = [token for token in self.spec["added_tokens"] if token["content"].startswith(UNUSED_PREFIX)]
        return frozenset(token["id"] for token in tokens if not token["special"])

    @cached_property
    def unused_ids(self) -> frozenset[int]:
        """The placeholders that no template or configuration file refers to."""
        if not self.placeholder_ids:
            return frozenset()
        names = find_files(self.files, [*TEMPLATE_FILES, "processor_config.json"])
        texts = [(self.files.directory / name).read_text(encoding="utf-8") for name in names]
        named = set(_UNUSED_TOKEN.findall(str([texts, self.get_special_token_config()])))
        settings = str([self.files.config, self.files.read_config_file("generation_config.json")])
        id_values = " ".join(re.findall(r"token\w*': (\[[^]]*]|\d+)", settings))
        ids = self.placeholder_ids.difference(map(int, re.findall(r"\d+", id_values)))
        return frozenset(i for i in ids if _UNUSED_TOKEN.fullmatch(self.tokens[i]) and self.tokens[i] not in named)

    @cached_property
    def token_to_id(self) -> dict[str, int]:
        vocab = self.spec["model"]["vocab"]
        model_ids = vocab if isinstance(vocab, dict) else {piece: index for index, (piece, _) in enumerate(vocab)}
        return model_ids | {token["content"]: token["id"] for token in self.spec["added_tokens"]}

    @cached_property
    def tokens(self) -> list[str]:
        """Each id's entry in the vocabulary; '' where an id is unassigned."""
        tokens = [""] * (max(self.token_to_id.values()) + 1)
        for token, index in self.token_to_id.items():
            tokens[index] = token
        return tokens

    @cached_property
    def embedding_rows(self) -> int:
        config = self.files.config
        return max(config.get("text_config", config).get("vocab_size", 0), len(self.tokens))

    @cached_property
    def fallback_ids(self) -> dict[int, int]:
        """SentencePiece's ids for raw bytes, with the byte that each stands for."""
        names = [] if self.is_byte_level else [f"<0x{byte:02X}>" for byte in range(256)]
        return {self.token_to_id[name]: byte for byte, name in enumerate(names) if name in self.token_to_id}

    def token_to_bytes(self, token: str) -> bytes:
        if self.is_byte_level:
            return token.translate(_CHARACTER_TO_BYTE).encode("latin-1", "replace")
        return token.replace("▁", " ").encode()

    @cached_property
    def token_bytes(self) -> list[bytes]:
        if self.is_byte_level:
            # Each character stands for one byte, so the whole vocabulary converts in one call.
            joined, ends = self.token_to_bytes("".join(self.tokens)), accumulate(map(len, self.tokens), initial=0)
            token_bytes = [joined[start:end] for start, end in pairwise(ends)]
        else:
            token_bytes = [self.token_to_bytes(token) for token in self.tokens]
        for index in self.added_ids:
            token_bytes[index] = self.tokens[index].encode()
        for index, byte in self.fallback_ids.items():
            token_bytes[index] = bytes([byte])
        return token_bytes

    @property
    def ordinary_token_bytes(self) -> list[bytes]:
        return [token for index, token in enumerate(self.token_bytes) if index not in self.added_ids]

    def decode_token(self, index: int) -> str | None:
        """Return the token's text, or None if it contains a partial UTF-8 character."""
        try:
            return self.token_bytes[index].decode()
        except UnicodeDecodeError:
            return None

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return encode_texts(self.backend, texts)

    def encode_with_special_tokens(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode trusted `texts`, in which the string of a special token denotes that token."""
        self.backend.encode_special_tokens = False
        try:
            return self.encode(texts)
        finally:
            self.backend.encode_special_tokens = True

    @cached_property
    def start_ids(self) -> list[int]:
        """The ids that the tokenizer prepends to every text, such as BOS."""
        with_special_tokens, without_special_tokens = self.backend.encode("a").ids, self.encode(["a"])[0]
        return with_special_tokens[: with_special_tokens.index(without_special_tokens[0])]

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The tokens with which the model ends a text or a turn."""
        eos_ids = (self.files.config | self.files.read_config_file("generation_config.json")).get("eos_token_id")
        eos_ids = eos_ids if isinstance(eos_ids, list) else [eos_ids]
        return frozenset([*eos_ids, self.hf_tokenizer.eos_token_id]) - {None}

    @cached_property
    def end_of_turn_id(self) -> int | None:
        """The token that both closes a turn in the chat template and stops the model."""
        if not self.hf_tokenizer.chat_template:
            return None
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _SEPARATOR}]
        turn_suffix = self.hf_tokenizer.apply_chat_template(turns, tokenize=False).partition(_SEPARATOR)[2]
        return next((i for i in sorted(self.end_ids) if i < len(self.tokens) and self.tokens[i] in turn_suffix), None)

    @property
    def is_chat(self) -> bool:
        """Whether the model stops at the end of a turn. Some base models, such as Qwen2.5's, have only a template."""
        return self.end_of_turn_id is not None

    def build_no_prefix_tokenizer(self, pre_tokenizer: TokenizerSpec | None = None) -> Tokenizer:
        """Build a tokenizer with the same model and no prefix space, for encoding fragments of a text."""
        normalizers = [step for step in flatten_components(self.spec["normalizer"]) if not _edits_text_ends(step)]
        overrides: dict[str, TokenizerSpec] = {
            "ByteLevel": {"add_prefix_space": False},
            "Metaspace": {"prepend_scheme": "never"},
        }
        steps = [
            s | overrides.get(s["type"], {}) for s in flatten_components(pre_tokenizer or self.spec["pre_tokenizer"])
        ]
        if {"WhitespaceSplit", "Metaspace"} <= {step["type"] for step in steps}:
            # WhitespaceSplit would drop the leading space that marks the start of a word.
            normalizers.append({"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "})
            steps = [step for step in steps if step["type"] != "WhitespaceSplit"]
        spec = {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "model": _EMPTY_MODEL,
        }
        tokenizer = Tokenizer.from_str(orjson.dumps(spec).decode())
        tokenizer.model = self.backend.model
        return tokenizer

    @cached_property
    def _fragment_encoder(self) -> tuple[Tokenizer, np.ndarray]:
        tokenizer = self.build_no_prefix_tokenizer()
        non_special_tokens = [token for token in self.backend.get_added_tokens_decoder().values() if not token.special]
        tokenizer.add_tokens([*non_special_tokens, AddedToken(_SEPARATOR, normalized=False)])
        added = tokenizer.get_added_tokens_decoder()
        base_ids = np.arange(max(len(self.tokens), max(added) + 1), dtype=np.int32)
        for index, token in added.items():
            base_ids[index] = self.token_to_id.get(token.content, -1)
        return tokenizer, base_ids

    def encode_fragments(self, fragments: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Encode many short strings, each as if inside a text. Return a flat array of ids and the offsets into it."""
        tokenizer, base_ids = self._fragment_encoder
        # Fragments are joined, because an Encoding object for each would take longer than the tokenization.
        joined = (
            _SEPARATOR.join([fragment.replace(_SEPARATOR[0], "\ufffd") for fragment in batch]) + _SEPARATOR
            for batch in batched(fragments, _FRAGMENTS_PER_TEXT)
        )
        encodings = (encode_texts(tokenizer, batch) for batch in batched(joined, _TEXTS_PER_CALL))
        ids = base_ids[np.fromiter(chain.from_iterable(chain.from_iterable(encodings)), np.int32)]
        ends = np.flatnonzero(ids < 0)
        return ids[ids >= 0], np.concatenate([[0], ends - np.arange(len(ends))])

    def find_round_trip_failures(self, ids: Sequence[int], add_context: Callable[[str], str] = str) -> list[int]:
        """Return the `ids` that are absent from the encoding of their own text, which must be valid UTF-8."""
        encoded, offsets = self.encode_fragments([add_context(self.token_bytes[index].decode()) for index in ids])
        fragment_indices = np.repeat(np.arange(len(ids)), np.diff(offsets))
        expected = np.array(ids, dtype=np.int64)
        return np.delete(expected, fragment_indices[encoded == expected[fragment_indices]]).tolist()

    @contextmanager
    def disable_whole_word_lookup(self) -> Iterator[None]:
        """Disable `ignore_merges`, which some runtimes do not implement."""
        model = self.backend.model
        original, model.ignore_merges = model.ignore_merges, False
        try:
            yield
        finally:
            model.ignore_merges = original

    def get_special_token_config(self) -> dict[str, Any]:
        """Return the special tokens and the chat template that prompts depend on."""
        names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
        if self._uses_auto_tokenizer:
            config = {name: getattr(self.hf_tokenizer, name) for name in names}
        else:
            read_config = self.files.read_config_file
            stored = read_config("special_tokens_map.json") | read_config("tokenizer_config.json")
            if (template := self.files.directory / "chat_template.jinja").exists():
                stored["chat_template"] = template.read_text(encoding="utf-8")
            config = {name: stored.get(name) for name in names}
            config = {name: value["content"] if isinstance(value, dict) else value for name, value in config.items()}
        return config | {"empty_text_ids": self.backend.encode("").ids}

    def copy_config_files(self, output_directory: Path) -> None:
        """Write the files that accompany tokenizer.json: special tokens, chat template and limits."""
        if self._uses_auto_tokenizer:
            self.hf_tokenizer.save_pretrained(output_directory)
            for stale in chain.from_iterable(
                map(output_directory.glob, ("*.model", "vocab.*", "merges.txt", TEKKEN_FILE))
            ):
                stale.unlink()
        else:
            copy_base_files(self.files, ["tokenizer_config.json"], output_directory)
        names = find_files(self.files, ["special_tokens_map.json", *TEMPLATE_FILES])
        copy_base_files(self.files, names, output_directory)
