"""The size and the inputs of a run's acceptance check."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from vocab_ray.acceptance.cases import build_cases
from vocab_ray.data.pairs import Pair, collect_pair_texts, read_pairs
from vocab_ray.data.settings import PairSettings
from vocab_ray.errors import VocabRayError
from vocab_ray.pipeline.config import AdaptInputs
from vocab_ray.pipeline.context import AdaptContext
from vocab_ray.pipeline.stages.acceptance import AcceptanceBaseline, BaseAcceptanceStage
from vocab_ray.train.config import TrainConfig

# The cost for both models, in tokens of a forward pass. A decoded token costs more than a prefilled one.
_PASSAGE_COST_TOKENS, _PAIR_COST_TOKENS, _INSTRUCTIONS_COST_TOKENS = 2300, 1600, 9000
# On a CPU this keeps the check within a fifth of the training, which costs about 3.5 forward passes per token.
_TRAIN_TOKENS_PER_PASSAGE = {"cpu": 3500, "cuda": 1000}
_MAX_DEFAULT_PASSAGES = 500


def load_acceptance_pairs(inputs: AdaptInputs) -> tuple[AdaptInputs, list[Pair]]:
    """Return `inputs` with the texts of --acceptance-pairs kept out of training, and those pairs."""
    if not (names := inputs.run_settings.acceptance_pairs):
        return inputs, []
    if inputs.model_config.is_encoder_decoder:
        raise VocabRayError("--acceptance-pairs needs a causal model: an encoder-decoder gets no acceptance check.")
    pairs = read_pairs(names, PairSettings(), ["source", "summary"])
    return replace(inputs, decontamination_texts=inputs.decontamination_texts + collect_pair_texts(pairs)), pairs


def get_passage_count(inputs: AdaptInputs, config: TrainConfig) -> int:
    if inputs.model_config.is_encoder_decoder:
        return 0
    default_count = min(max(config.tokens // _TRAIN_TOKENS_PER_PASSAGE[config.device], 1), _MAX_DEFAULT_PASSAGES)
    return inputs.run_settings.acceptance_documents or default_count


def estimate_forward_tokens(passage_count: int, pair_count: int, *, is_chat: bool) -> int:
    """Return the token count of a forward pass that takes as long as the check of both models."""
    pair_tokens = min(pair_count, passage_count) * _PAIR_COST_TOKENS
    return passage_count * _PASSAGE_COST_TOKENS + pair_tokens + is_chat * _INSTRUCTIONS_COST_TOKENS


def run_base_acceptance(
    context: AdaptContext, part: Literal["validation", "test"], passage_count: int, pairs: Sequence[Pair]
) -> AcceptanceBaseline | None:
    """Build the cases from one `part` of the held-out documents, and run the base on them. T5 has none."""
    if context.base.files.is_encoder_decoder:
        return None
    cases = build_cases(context.tokenizer, context.corpus.read_held_out(part), passage_count, pairs)
    stage = BaseAcceptanceStage(base=context.base, cases=cases)
    return AcceptanceBaseline(cases, context.stages.run(stage).read_result())
