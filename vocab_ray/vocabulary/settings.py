import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import regex
from pydantic import AfterValidator, Field, field_validator

from vocab_ray.settings import Settings
from vocab_ray.vocabulary.scripts import compile_script_pattern

Method = Literal["words", "phrases", "paper", "paper-unfiltered"]
REUSE_POLICIES = ("dead", "none", "paper", "rare", "composite")
DEFAULT_BUDGET = 10_000
# Absolute, because a cluster's workers have another working directory.
ListFile = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]


class RuleSettings(Settings):
    """What may become a token"""

    min_documents: int = Field(5, ge=1, le=1000, description="minimum documents or groups that contain a new token")
    join_capitalised: bool = Field(False, description="allow capitalised words in new tokens, and so names")
    exclude: ListFile | None = Field(
        None, description="file of terms, one per line, whose words no new token may contain"
    )
    script: str | None = Field(
        None, description="retire rare or composite tokens only from this Unicode script, such as Latin, or Japanese"
    )

    @field_validator("script")
    @classmethod
    def _validate_script(cls, script: str | None) -> str | None:
        try:
            compile_script_pattern(script and re.sub(r"\W", "?", script))
        except regex.error:
            raise ValueError("give Japanese or a Unicode script, such as Latin, Han or Cyrillic") from None
        return script


class VocabularySettings(Settings):
    """Choosing tokens and rows"""

    method: Method = Field(
        "words", description="how tokens are chosen; without it, `adapt` uses phrases when it distills"
    )
    budget: int | None = Field(
        None,
        ge=0,
        description="maximum embedding rows to change or add (default: 10,000 in `vocab`; in `adapt`, one for each 160 "
        "training tokens, from 100 to 10,000)",
    )
    slots: str = Field(
        "dead", description=f"rows to reuse before growing: {', '.join(REUSE_POLICIES)}, or a file of ids"
    )
    max_growth: int | None = Field(None, ge=0, description="maximum rows to add to the matrices (default: no limit)")
    include: ListFile | None = Field(None, description="file of terms, one per line, that must each become one token")
    word_list: ListFile | None = Field(
        None,
        description="for unigram tokenizers: take the new pieces from this file, in order, and not from the corpus",
    )
    scores: Literal["fitted", "inherit"] = Field(
        "fitted", description="for unigram tokenizers: score new pieces by the corpus, or as the pieces they replace"
    )

    @field_validator("slots", mode="before")
    @classmethod
    def _validate_slots(cls, slots: Any) -> str:
        if slots not in REUSE_POLICIES and not os.path.isfile(str(slots)):
            raise ValueError(f"give one of {', '.join(REUSE_POLICIES)}, or a file of ids")
        return slots if slots in REUSE_POLICIES else os.path.abspath(slots)

    @property
    def slots_file(self) -> Path | None:
        return None if self.slots in REUSE_POLICIES else Path(self.slots)

    @property
    def needs_weights(self) -> bool:
        return self.slots in ("dead", "rare", "paper")
