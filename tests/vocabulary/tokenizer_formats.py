"""Builders of tiny tokenizers in the file formats of Gemma, Mistral and tekken."""

import json
from base64 import b64encode

import sentencepiece

from vocab_ray.storage.files import write_json
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.vocabulary.spiece import read_spiece
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

# The pattern of tekken, which gpt-oss's resembles: it splits at changes of case, and not at combining marks.
CASED_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPIECE_SIZE, PLACEHOLDER_COUNT = 900, 120


def _train_spiece(directory, texts, **options):
    with (directory / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=file, vocab_size=SPIECE_SIZE, model_type="bpe", num_threads=1,
            byte_fallback=True, split_digits=True, normalization_rule_name="identity", remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True, minloglevel=2, **options,
        )  # fmt: skip


def build_mistral_spiece(directory, texts):
    """As in Mistral 7B, the piece for two spaces has the score -1e9."""
    _train_spiece(directory, texts)
    model = read_spiece(directory / "tokenizer.model")
    model.pieces.add(piece="▁▁", score=-1e9)
    (directory / "tokenizer.model").write_bytes(model.SerializeToString())
    write_json(directory / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})
    write_json(directory / "config.json", {"model_type": "mistral", "vocab_size": SPIECE_SIZE + 1})


def build_gemma_spiece(directory, texts):
    symbols = ["<mask>", "\n", *(f"<unused{index}>" for index in range(PLACEHOLDER_COUNT))]
    special = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}
    _train_spiece(directory, texts, add_dummy_prefix=False, user_defined_symbols=symbols, **special)
    write_json(directory / "tokenizer_config.json", {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True})


def build_tekken(directory, byte_level_directory):
    source = ModelTokenizer.from_file(ModelFiles.from_directory(byte_level_directory))
    tokens = source.ordinary_token_bytes[:1500]
    vocab = [
        {"rank": rank, "token_bytes": b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate([*sorted(tokens[:256]), *tokens[256:]])
    ]
    special = [{"rank": i, "token_str": t, "is_control": True} for i, t in enumerate(["<unk>", "<s>", "</s>", "<pad>"])]
    sizes = {"num_vocab_tokens": 1500, "default_vocab_size": 1410, "default_num_special_tokens": 10}
    config = {"pattern": CASED_PATTERN, "version": "v7", **sizes}
    (directory / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab, "special_tokens": special}))
    (directory / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}</s>{% endfor %}")
