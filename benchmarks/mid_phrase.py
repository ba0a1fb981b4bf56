"""What a prompt that stops inside a phrase costs: bits per byte of the true next words, as a ratio to the base model.

Held-out documents of a finished `adapt` run are cut between words. A cut is mid-phrase if the uncut text has no token
boundary there; prompt and continuation are then tokenized apart, as they are when a model is prompted. For a model
that writes new tokens, a further row scores the prompts as `serve` heals them.
"""

import argparse
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vocab_ray.data.corpus import Corpus
from vocab_ray.generation.prompt_encoder import PromptEncoder
from vocab_ray.metrics.bits_per_byte import Passage, encode_passages
from vocab_ray.metrics.significance import compute_bootstrap_means, compute_confidence_interval
from vocab_ray.model.loading import load_model_on_device
from vocab_ray.storage.model_files import find_model
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.spans import SpanSplitter
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

PROMPT_WORDS, NEXT_WORDS = 30, 8


def select_prompts(tokenizer: ModelTokenizer, documents: list[str], count: int) -> dict[bool, list[Passage]]:
    """Return each document's first cut of either kind after the first words, keyed by whether it is mid-phrase."""
    passages_by_kind: dict[bool, list[Passage]] = {False: [], True: []}
    prefix = SpanSplitter.from_tokenizer(tokenizer).prefix.encode()
    for text in documents:
        ids = tokenizer.encode([text[:2000]])[0]
        boundaries = set(np.cumsum([len(tokenizer.token_bytes[index]) for index in ids]).tolist())
        spaces = [match.start() for match in re.finditer(r"(?<=\S) (?=\S)", text[:2000])]
        kinds = {}
        for space, end in zip(spaces[PROMPT_WORDS:], spaces[PROMPT_WORDS + NEXT_WORDS :], strict=False):
            is_inside = len(prefix + text[:space].encode()) not in boundaries
            kinds.setdefault(is_inside, Passage(text[:space], text[space:end]))
        for is_inside, passage in kinds.items():
            passages_by_kind[is_inside].append(passage)
    return {kind: passages[:count] for kind, passages in passages_by_kind.items()}


@torch.inference_mode()
def compute_logprobs(model: Any, ids: list[int], start: int) -> torch.Tensor:
    """Return the distribution of each token from `start` on."""
    logits = model(torch.tensor([ids[:-1]], device=model.device), logits_to_keep=len(ids) - start).logits
    return logits[0].float().log_softmax(1)


def sum_logprobs(logprobs: torch.Tensor, ids: list[int], tail_ids: list[int], encoder: PromptEncoder) -> float:
    """Return the log-probability of generating `ids`, the first of which heal `tail_ids`."""
    total = 0.0
    for row, token_id in zip(logprobs, ids, strict=True):
        if tail_ids:
            if token_id not in (allowed_ids := encoder.list_healing_ids(tail_ids)):
                return -np.inf
            total -= float(row[allowed_ids].logsumexp(0))
            tail_ids = tail_ids[1:] if token_id == tail_ids[0] else []
        total += float(row[token_id])
    return total


def score_passage(model: Any, encoder: PromptEncoder, edit: VocabularyEdit, passage: Passage) -> tuple[float, float]:
    """Return the continuation's negative log-probability, without and with healing."""
    inputs = encode_passages(encoder.tokenizer, [passage], edit)
    (ids,), (length,) = inputs.documents, inputs.prompt_lengths
    prompt = encoder.split_tail(ids[:length])
    logprobs = compute_logprobs(model, ids, start := len(prompt.ids))
    healed = sum_logprobs(logprobs, ids[start:], prompt.tail_ids, encoder)
    # Healing also allows the tokens of the uncut text.
    joint_ids = encoder.encode(passage.prefix + passage.continuation)
    if prompt.tail_ids and joint_ids != ids and joint_ids[:start] == prompt.ids:
        joint = sum_logprobs(compute_logprobs(model, joint_ids, start), joint_ids[start:], prompt.tail_ids, encoder)
        healed = np.logaddexp(healed, joint)
    return -sum_logprobs(logprobs[length - start :], ids[length:], [], encoder), -healed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--base", required=True)
    parser.add_argument("--prompts", type=int, default=100)
    options = parser.parse_args()
    encoders = [PromptEncoder(find_model(name, with_weights=True)) for name in (options.base, options.run / "model")]
    documents = Corpus.open(options.run / "stages" / "corpus").read_held_out("test")
    passages = select_prompts(encoders[1].tokenizer, documents, options.prompts)
    nats: dict[bool, list[np.ndarray]] = {False: [], True: []}
    for encoder in encoders:
        model, edit = (
            load_model_on_device(encoder.tokenizer.files.directory),
            VocabularyEdit.load_or_empty(encoder.tokenizer),
        )
        for kind in nats:
            nats[kind].append(np.array([score_passage(model, encoder, edit, each) for each in passages[kind]]).T)
    print(f"| Prompt ends | Prompts | Next {NEXT_WORDS} words, ratio to base | Extra bits (95%) |\n|---|---|---|---|")
    for kind, ((base, _), (unhealed, healed)) in nats.items():
        name = "mid-phrase" if kind else "between tokens"
        for label, adapted in ({name: unhealed} | ({} if edit.is_read_only else {f"{name}, healed": healed})).items():
            bits = (adapted - base) / np.log(2)
            low, high = compute_confidence_interval(compute_bootstrap_means(bits))
            ratio = adapted.mean() / base.mean()
            print(f"| {label} | {len(bits)} | {ratio:.3f} | {bits.mean():+.1f} ({low:+.1f} to {high:+.1f}) |")


if __name__ == "__main__":
    main()
