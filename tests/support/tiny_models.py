"""Builders of tiny base models, one for each tokenizer family and its traps."""

import json
from pydoc_data.topics import topics

import sentencepiece
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

FAMILIES = ("llama", "qwen2", "gpt2", "mistral")
GENERAL_TEXT = list(topics.values())
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}assistant:"
# Only whole-word lookup reaches the first; no text reaches the second, since digits go in threes at most.
LOOKUP_ONLY, UNREACHABLE = "Ġabnormality", "12345"
PADDING_ROWS = 8


def _build_split_pattern(digits):
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    return words + digits + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _build_byte_level_spec(family):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=family == "gpt2")
    if family != "gpt2":
        split = pre_tokenizers.Split(
            Regex(_build_split_pattern(r"\p{N}{1,3}" if family == "llama" else r"\p{N}")), "isolated"
        )
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, tokenizer.pre_tokenizer])
    if family == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*GENERAL_TEXT, *["пациент\u00a0 \u00a0 à 患者"] * 60], trainer)
    spec = json.loads(tokenizer.to_str())
    if family == "llama":
        spec["model"]["ignore_merges"] = True
        spec["model"]["vocab"] |= {LOOKUP_ONLY: 1500, UNREACHABLE: 1501}
    return spec


def _build_sentencepiece_spec():
    tokenizer = Tokenizer(models.BPE())
    splitter = pre_tokenizers.Split(Regex(r"▁?\p{L}+|\p{N}|▁?[^▁\s\p{L}\p{N}]+|▁+|\s"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(split=False), splitter])
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=1500, special_tokens=fallback, show_progress=False)
    tokenizer.train_from_iterator([text.replace("\n", " ") for text in GENERAL_TEXT], trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    spec = json.loads(tokenizer.to_str())
    spec["model"]["byte_fallback"], spec["added_tokens"] = True, []
    return spec


def build_tokenizer(family, directory):
    tokenizer = Tokenizer.from_str(
        json.dumps(_build_sentencepiece_spec() if family == "mistral" else _build_byte_level_spec(family))
    )
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    if family in ("llama", "mistral"):
        start = ("<|start|>", tokenizer.token_to_id("<|start|>"))
        tokenizer.post_processor = processors.TemplateProcessing(single="<|start|> $A", special_tokens=[start])
    tokenizer.save(str(directory / "tokenizer.json"))
    tokenizer_class = {"qwen2": "Qwen2Tokenizer", "gpt2": "GPT2Tokenizer"}.get(family, "PreTrainedTokenizerFast")
    config = {"tokenizer_class": tokenizer_class, "bos_token": "<|start|>", "eos_token": "<|end|>", "unk_token": None}
    config |= {"pad_token": "<|end|>", "chat_template": CHAT_TEMPLATE} if family == "qwen2" else {}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer


def build_encoder(directory):
    """A BERT, in torch's own format as the medical and legal ones are."""
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    trainer = trainers.WordPieceTrainer(vocab_size=1500, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator(GENERAL_TEXT, trainer)
    transformers.BertTokenizer(vocab=tokenizer.get_vocab(), model_max_length=64).save_pretrained(directory)
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=1500, max_position_embeddings=64, **shape))
    model.config.save_pretrained(directory)
    torch.save(model.state_dict(), directory / "pytorch_model.bin")


def build_t5(directory, *, is_tied):
    """With T5's layout: sentinels after the pieces, and padding rows after those. Untied, it is an mT5."""
    lines = [line for text in GENERAL_TEXT for line in text.splitlines() if line.strip()]
    special = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    with (directory / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=file, vocab_size=1500, character_coverage=1, num_threads=1,
            minloglevel=2, **special,
        )  # fmt: skip
    transformers.T5Tokenizer.from_pretrained(directory, extra_ids=20).save_pretrained(directory)
    torch.manual_seed(0)
    shape = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
    config = transformers.AutoConfig.for_model("t5" if is_tied else "mt5", vocab_size=1520 + PADDING_ROWS, **shape)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    if not is_tied:
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.shared.weight) / 6)
    model.save_pretrained(directory)


def build_model(family, tokenizer, directory):
    size = tokenizer.get_vocab_size()
    shape = {
        "vocab_size": size + PADDING_ROWS * (family == "qwen2"),
        "bos_token_id": size - 2,
        "eos_token_id": size - 1,
    }
    shape |= {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
    if family != "gpt2":
        shape |= {"intermediate_size": 64, "num_key_value_heads": 2, "tie_word_embeddings": family == "qwen2"}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, initializer_range=0.1, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(directory)
