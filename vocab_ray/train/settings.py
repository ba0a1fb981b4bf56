from typing import Literal

from pydantic import Field, PositiveInt

from vocab_ray.settings import Settings


class TrainerSettings(Settings):
    """The trainer"""

    lora_rank: int = Field(32, ge=1, description="rank of the adapters")
    lora_alpha: float | None = Field(None, gt=0, description="their scale times their rank (default: twice the rank)")
    optimizer: Literal["muon", "adamw"] | None = Field(
        None, description="of the adapters (default: muon, but adamw with --training paper)"
    )
    learning_rate: float | None = Field(None, gt=0, description="of the adapters (default: by model width and length)")
    row_learning_rate: float | None = Field(
        None, gt=0, description="of the new rows, as a share of a typical embedding weight (default: by length)"
    )
    patience: int | None = Field(
        None, ge=1, description="stop after this many evaluations without a better one (default: 4, unless distilling)"
    )
    seed: int = Field(0, ge=0, lt=2**31, description="for the order of text, the adapters' start and sampling")
    device: Literal["cpu", "cuda"] | None = Field(None, description="where to train (default: GPUs, if there are any)")
    precision: Literal["bfloat16", "float32"] | None = Field(
        None, description="default: bfloat16 if the hardware has it and the checkpoint was made for it"
    )
    float8: bool = Field(False, description="multiply by the frozen weights in FP8; faster on H100s, and less precise")
    workers: int | None = Field(None, ge=1, description="training processes (default: one for each GPU, or one)")
    zero_stage: int | None = Field(
        None, ge=0, le=3, description="DeepSpeed ZeRO stage (default: 3 if the model must be sharded to fit, else 0)"
    )
    gradient_checkpointing: bool | None = Field(None, description="recompute activations (default: if needed to fit)")
    four_bit: bool | None = Field(
        None, description="store the frozen weights in 4 bits while training (default: if nothing else fits)"
    )


class TrainSettings(TrainerSettings):
    """Training"""

    train_tokens: int | None = Field(
        None,
        ge=0,
        description="tokens to train on (default: one pass, at most 500,000 on a CPU or 100 million on GPUs)",
    )
    train_more: tuple[PositiveInt, ...] = Field(
        (), description="train the finished run on this many more tokens; list another number for each later round"
    )
    training: Literal["default", "distill", "next-token", "paper"] = Field(
        "default",
        description="`distill` matches the base model, `next-token` predicts the corpus, and `paper` is the recipe of "
        "Balde et al. (default: distill, but next-token for T5 or --budget 0)",
    )
    new_tokens: Literal["read", "write"] | None = Field(
        None, description="whether the model only reads new tokens or also writes them (default: read if distilling)"
    )
    batch_tokens: int | None = Field(None, ge=16, description="tokens in each update (default: by length)")
    context: int | None = Field(None, ge=16, description="longest training sequence (default: by length, up to 2,048)")
    rehearsal: float | None = Field(
        None, ge=0, lt=1, description="share of training that is general text, against forgetting (default: 0.05)"
    )
    eval_tokens: int | None = Field(
        None, ge=100, description="held-out tokens to score (default: 32,000 on a CPU, 400,000 on a GPU)"
    )


class FineTuneSettings(TrainerSettings):
    """Fine-tuning"""

    epochs: int = Field(5, ge=1, description="passes over the pairs; the best checkpoint is kept")
    batch_pairs: int = Field(16, ge=1, description="pairs in each update")
    chat: bool | None = Field(None, description="prompt as a conversation (default: for chat models)")
    context: int | None = Field(None, ge=32, description="most tokens in a pair (default: the model's, up to 8,192)")
