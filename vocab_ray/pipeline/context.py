"""What every stage of `adapt` after the corpus is built from."""

from dataclasses import dataclass

from vocab_ray.data.corpus import Corpus
from vocab_ray.model.loading import ModelLoader
from vocab_ray.pipeline.config import AdaptConfig
from vocab_ray.pipeline.stages.base import StageRunner
from vocab_ray.vocabulary.tokenizer import ModelTokenizer


@dataclass(frozen=True)
class AdaptContext:
    stages: StageRunner
    config: AdaptConfig
    base: ModelLoader
    tokenizer: ModelTokenizer
    corpus: Corpus
    general_corpus: Corpus | None
