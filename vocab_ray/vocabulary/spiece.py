"""The SentencePiece model file, which some runtimes read instead of tokenizer.json."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

SPIECE_FILES = ("spiece.model", "sentencepiece.bpe.model", "tokenizer.model")
ScoredPiece = tuple[str, float]


def find_spiece(directory: Path) -> Path | None:
    return next((directory / name for name in SPIECE_FILES if (directory / name).exists()), None)


def read_spiece(path: Path) -> Any:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    return ModelProto.FromString(path.read_bytes())


def load_spiece_tokenizer(path: Path) -> Any:
    """Load a unigram model that has no configuration file to name its tokenizer class."""
    from transformers import PreTrainedTokenizerFast

    model = read_spiece(path)
    trainer_spec, pieces = model.trainer_spec, [(piece.piece, piece.score) for piece in model.pieces]
    if trainer_spec.model_type != trainer_spec.UNIGRAM:
        raise ValueError(f"{path.name} is not a unigram model, and has no tokenizer_config.json beside it")
    tokenizer = Tokenizer(models.Unigram(pieces, trainer_spec.unk_id, trainer_spec.byte_fallback))
    if character_map := model.normalizer_spec.precompiled_charsmap:
        tokenizer.normalizer = normalizers.Precompiled(character_map)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    ids = {name: getattr(trainer_spec, f"{name}_id") for name in ("unk", "bos", "eos", "pad")}
    special = {f"{name}_token": pieces[index][0] for name, index in ids.items() if index >= 0}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def write_spiece(
    source: Path,
    base_tokens: Sequence[str],
    pieces: Sequence[ScoredPiece],
    special_ids: frozenset[int],
    directory: Path,
) -> None:
    """Write `source` with `pieces` applied. They are matched by text, because some tokenizer classes shift ids."""
    model, ids = read_spiece(source), {token: index for index, token in enumerate(base_tokens)}
    for piece in model.pieces:
        if piece.piece in ids and pieces[ids[piece.piece]][0] != piece.piece:
            piece.piece, piece.score = pieces[ids[piece.piece]]
            piece.type = piece.NORMAL
    if len(pieces) > len(base_tokens):  # ids in between, such as T5's sentinels, need entries too
        present = {piece.piece for piece in model.pieces}
        for index in range(max(index for index, (token, _) in enumerate(pieces) if token in present) + 1, len(pieces)):
            piece = model.pieces.add(piece=pieces[index][0], score=pieces[index][1])
            piece.type = piece.USER_DEFINED if index in special_ids else piece.NORMAL
    model.trainer_spec.vocab_size = len(model.pieces)
    (directory / source.name).write_bytes(model.SerializeToString())


def compute_merge_scores(path: Path, merge_count: int) -> list[float]:
    """Return falling scores below all of those in `path`, so that SentencePiece applies the new merges last.

    Mistral's runs of spaces score -1e9, where float32 values are 64 apart, so the scores are consecutive bit patterns.
    """
    min_score = np.float32(min(-1.0, *(piece.score for piece in read_spiece(path).pieces)))
    return (min_score.view(np.int32) + np.arange(1, merge_count + 1, dtype=np.int32)).view(np.float32).tolist()
