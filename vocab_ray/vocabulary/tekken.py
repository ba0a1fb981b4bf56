"""Mistral's tekken.json, which mistral-common reads instead of tokenizer.json. A token's rank gives its id."""

from base64 import b64decode, b64encode
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import orjson
from tokenizers import Regex, pre_tokenizers

from vocab_ray.storage.files import read_json

TEKKEN_FILE = "tekken.json"


def load_tekken_tokenizer(directory: Path) -> Any:
    """Load the tokenizer of a directory with tekken.json as a `tokenizers` backend that gives mistral-common's ids."""
    from transformers import AutoTokenizer
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    if not (directory / "tokenizer.json").exists():
        tokenizer = convert_tekken_tokenizer(str(directory / TEKKEN_FILE))
        if tokenizer.chat_template is None and not find_spec("mistral_common"):
            raise ValueError(f"the chat template of {TEKKEN_FILE} needs `pip install mistral-common`")
        tokenizer.add_bos_token = True
        return tokenizer
    tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False, mistral_format=False)
    # Several Mistral models ship a tokenizer.json with another pattern than the one that they were trained with.
    split = pre_tokenizers.Split(Regex(read_json(directory / TEKKEN_FILE)["config"]["pattern"]), "isolated")
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
    return tokenizer


def read_tekken_tokens(path: Path) -> tuple[str, dict[int, bytes]]:
    """Return the pattern, and the bytes of each id that is not special."""
    tekken = read_json(path)
    config = tekken["config"]
    ids = range(config["default_num_special_tokens"], config["default_vocab_size"])
    entries = zip(ids, tekken["vocab"], strict=False)
    return config["pattern"], {index: b64decode(entry["token_bytes"]) for index, entry in entries}


def write_tekken(source: Path, pattern: str, new_tokens: list[bytes], output_directory: Path) -> None:
    """Write `source` with `new_tokens` after its last id, in place of the entries that it has but does not use."""
    tekken = read_json(source)
    config = tekken["config"]
    vocab = tekken["vocab"][: config["default_vocab_size"] - config["default_num_special_tokens"]]
    vocab += [
        {"rank": rank, "token_bytes": b64encode(token).decode(), "token_str": token.decode(errors="replace")}
        for rank, token in enumerate(new_tokens, len(vocab))
    ]
    config |= {"pattern": pattern, "num_vocab_tokens": len(vocab)}
    config["default_vocab_size"] += len(new_tokens)
    (output_directory / TEKKEN_FILE).write_bytes(orjson.dumps(tekken | {"vocab": vocab}))
