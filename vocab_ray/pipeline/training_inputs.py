"""The stages of `adapt` that prepare a vocabulary's training: validation text, datasets and initial embeddings."""

from collections.abc import Sequence
from dataclasses import replace

from vocab_ray.acceptance.validation import encode_validation_set
from vocab_ray.metrics.bits_per_byte import (
    Passage,
    ScoringInputs,
    compute_bits_per_byte,
    encode_passages,
    split_passages,
)
from vocab_ray.model.checks import build_reference_text
from vocab_ray.pipeline.context import AdaptContext
from vocab_ray.pipeline.stages.acceptance import ValidationSetStage
from vocab_ray.pipeline.stages.answers import AnswerStage
from vocab_ray.pipeline.stages.base import Stage, load_tokenizer
from vocab_ray.pipeline.stages.dataset import DatasetStage
from vocab_ray.pipeline.stages.distillation_dataset import ANSWER_FRACTION, DistillationDatasetStage
from vocab_ray.pipeline.stages.embeddings import CALIBRATION_TOKENS, EmbeddingInitStage
from vocab_ray.pipeline.stages.general_text import ExcerptStage, SamplingStage
from vocab_ray.pipeline.stages.scoring import BaseScoringStage
from vocab_ray.pipeline.stages.training_round import TrainingStage
from vocab_ray.storage import remote
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.storage.stage_cache import StageOutput
from vocab_ray.train.config import TrainConfig
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

_MAX_SAMPLED_TOKENS = {"cpu": 32_000, "cuda": 1_000_000}
_MAX_EXCERPT_TOKENS = 256
_MAX_ANSWER_TOKENS = {"cpu": 200_000, "cuda": 10_000_000}  # with their prompts; a longer run repeats them


def prepare_training(context: AdaptContext, vocabulary: StageOutput) -> list[TrainingStage]:
    """Run the dataset and embedding stages, and return the training stage of each round without running it."""
    stages, base, config = context.stages, context.base, context.config.training
    edit = replace(VocabularyEdit.load(remote.download_files(vocabulary.directory)), is_read_only=config.is_read_only)
    calibration_tokens, rehearsal_texts = get_calibration_tokens(edit, config), _select_rehearsal_texts(context)
    build_stage = _build_distillation_stage if config.is_distilled else _build_next_token_stage
    datasets = [
        stages.run(build_stage(context, vocabulary, rehearsal_texts, index, token_count))
        for index, token_count in enumerate([max(config.tokens - calibration_tokens, 0), *context.config.train_more])
    ]
    embedding_init = stages.run(
        EmbeddingInitStage(
            base=base, edit=edit, corpus=context.corpus, dataset=datasets[0], calibration_tokens=calibration_tokens
        )
    )
    reference_text = build_reference_text(context.tokenizer, edit)
    tokenizer = load_tokenizer(ModelFiles.from_directory(vocabulary.directory))
    validation, base_bits_per_byte = _prepare_validation(context, tokenizer, edit)
    first_round = TrainingStage(
        model_files=base.files,
        edit=edit,
        config=config,
        dataset=datasets[0],
        has_examples=base.files.is_encoder_decoder,
        embedding_init=embedding_init,
        validation=validation,
        reference_text=reference_text,
        reference_ids=tokenizer.start_ids + tokenizer.encode([reference_text])[0],
        base_bits_per_byte=base_bits_per_byte,
        executor=stages.executor,
    )
    return [replace(first_round, dataset=dataset) for dataset in datasets]


def _build_next_token_stage(
    context: AdaptContext, vocabulary: StageOutput, rehearsal_texts: dict[str, list[str]], index: int, token_count: int
) -> Stage:
    config, length_ratio = context.config.training, 1 - vocabulary.read_result()["tokens_saved_percent"] / 100
    return DatasetStage(
        name=f"text-{index}",
        corpus=context.corpus,
        vocabulary=vocabulary,
        bytes_per_token=context.config.base_bytes_per_token / length_ratio,
        token_count=token_count,
        round_index=index,
        sequence_length=config.context,
        global_batch_size=config.rows_per_step,
        introduces_new_tokens=index == 0 and not config.is_paper,
        rehearsal_texts=rehearsal_texts,
        rehearsal_fraction=config.rehearsal,
        seed=config.seed,
        executor=context.stages.executor,
    )


def _build_distillation_stage(
    context: AdaptContext, vocabulary: StageOutput, rehearsal_texts: dict[str, list[str]], index: int, token_count: int
) -> Stage:
    """Generate the base's answers for round `index`, and return the stage that packs them with the other examples."""
    config = context.config.training
    answers = AnswerStage(
        name=f"answers-{index}",
        base=context.base,
        corpus=context.corpus,
        token_count=get_answer_tokens(config, token_count),
        sequence_length=config.context,
        bytes_per_token=context.config.base_bytes_per_token,
        seed=config.seed + index,
    )
    return DistillationDatasetStage(
        name=f"text-{index}",
        corpus=context.corpus,
        vocabulary=vocabulary,
        is_read_only=config.is_read_only,
        answers=context.stages.run(answers),
        bytes_per_token=context.config.base_bytes_per_token,
        token_count=token_count,
        round_index=index,
        sequence_length=config.context,
        global_batch_size=config.rows_per_step,
        rehearsal_texts=rehearsal_texts,
        rehearsal_fraction=config.rehearsal,
        seed=config.seed,
    )


def get_answer_tokens(config: TrainConfig, token_count: int) -> int:
    return min(int(ANSWER_FRACTION * token_count), _MAX_ANSWER_TOKENS[config.device])


def get_sampled_tokens(config: TrainConfig) -> int:
    """Return the tokens of rehearsal text that the base writes, unless `--general-corpus` supplies some of them."""
    return min(int(config.tokens * config.rehearsal), _MAX_SAMPLED_TOKENS[config.device])


def get_calibration_tokens(edit: VocabularyEdit, config: TrainConfig) -> int:
    return CALIBRATION_TOKENS if edit.rows and not config.is_paper else 0


def split_context_passages(context: AdaptContext, texts: Sequence[str], token_count: int) -> list[Passage]:
    return split_passages(context.tokenizer, texts, context.config.training.passage_tokens, token_count)


def _prepare_validation(
    context: AdaptContext, tokenizer: ModelTokenizer, edit: VocabularyEdit
) -> tuple[ScoringInputs, float]:
    """Return what training is evaluated on, and the base model's bits per byte on it.

    Next-token training is a baseline, so its own objective selects its checkpoint.
    """
    stages, base, config = context.stages, context.base, context.config.training
    token_count = config.eval_tokens // 5
    case_stage = ValidationSetStage(base=base, corpus=context.corpus, token_count=token_count)
    if config.is_distilled and (cases := stages.run(case_stage).read_result()):
        return encode_validation_set(cases, tokenizer, edit), cases["base_bits_per_byte"]
    passages = split_context_passages(context, context.corpus.read_held_out("validation"), token_count)
    output = stages.run(BaseScoringStage(name="validation", base=base, passages={"validation": passages}))
    scores = output.read_result()["validation"]
    return encode_passages(tokenizer, passages, edit), compute_bits_per_byte(sum(scores["nats"]), scores["bytes"])


def sample_texts(context: AdaptContext, stage: SamplingStage) -> dict[str, list[str]]:
    if not stage.prose_tokens + stage.chat_tokens or context.base.files.is_encoder_decoder:  # a T5 needs an input
        return {"prose": [], "chat": []}
    return context.stages.run(stage).read_result()


def _select_rehearsal_texts(context: AdaptContext) -> dict[str, list[str]]:
    base, config, general_corpus = context.base, context.config.training, context.general_corpus
    rehearsal_tokens = int(config.tokens * config.rehearsal)
    sampled_tokens = get_sampled_tokens(config)
    chat_tokens = sampled_tokens // 2 if context.tokenizer.is_chat else 0
    prose_tokens = 0 if general_corpus else sampled_tokens - chat_tokens
    sampling = SamplingStage(
        name="rehearsal", base=base, prose_tokens=prose_tokens, chat_tokens=chat_tokens, seed=config.seed + 1
    )
    texts = sample_texts(context, sampling)
    if general_corpus and rehearsal_tokens:
        excerpts = ExcerptStage(
            model_files=base.files,
            corpus=general_corpus,
            passage_tokens=min(config.context, _MAX_EXCERPT_TOKENS),
            total_tokens=chat_tokens or rehearsal_tokens,  # in proportion to the chats, which repeat in a long run
        )
        texts["prose"] = context.stages.run(excerpts).read_result()
    return texts
