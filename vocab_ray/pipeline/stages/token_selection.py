"""The stage that selects the new tokens and their embedding rows, using the base model's weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vocab_ray.data.corpus import Corpus
from vocab_ray.model.export import validate_exportable
from vocab_ray.model.export_config import build_export_config
from vocab_ray.model.loading import load_config, load_hf_tokenizer
from vocab_ray.model.undertrained import UndertrainedTokenDetector
from vocab_ray.pipeline.stages.base import load_tokenizer
from vocab_ray.pipeline.stages.corpus import read_counts
from vocab_ray.pipeline.stages.model_stage import ModelStage
from vocab_ray.pipeline.stages.vocabulary import build_vocabulary_metrics
from vocab_ray.storage.files import write_json
from vocab_ray.storage.stage_cache import RESULT_FILE, StageOutput
from vocab_ray.train.lora import find_adaptable_layers
from vocab_ray.train.validation import validate_trainable
from vocab_ray.vocabulary.choosing import VocabularyBuilder
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.rules import TokenRules
from vocab_ray.vocabulary.settings import RuleSettings, VocabularySettings
from vocab_ray.vocabulary.spans import SpanSplitter
from vocab_ray.vocabulary.writer import write_tokenizer


@dataclass(frozen=True, kw_only=True)
class TokenSelectionStage(ModelStage):
    """Writes a tokenizer for each of `variants` to a numbered subdirectory. Each method learns its tokens once."""

    name: str = "vocabulary"
    corpus: Corpus
    counts: StageOutput
    variants: Sequence[VocabularySettings]
    rule_settings: RuleSettings

    def format_progress(self) -> str:
        return "Choosing tokens and rows"

    def run(self, output_directory: Path) -> None:
        tokenizer, model = load_tokenizer(self.base.files), self.base.load_model()
        rules = {variant.method: TokenRules(tokenizer, variant.method, self.rule_settings) for variant in self.variants}
        counts, splitter = read_counts(self.counts.directory), SpanSplitter.from_tokenizer(tokenizer)
        builder = VocabularyBuilder.from_counts(self.corpus, counts, splitter, rules[self.variants[0].method])
        detector = UndertrainedTokenDetector(model, tokenizer) if tokenizer.supports_undertrained_detection else None
        edits: dict[VocabularySettings, VocabularyEdit] = {}
        for method in rules:
            variants = [variant for variant in self.variants if variant.method == method]
            edits.update(zip(variants, builder.build_edits(variants, rules[method], detector), strict=True))
        for edit in edits.values():
            validate_exportable(self.base.files.download(weights="safetensors"), edit, [*find_adaptable_layers(model)])
        validate_trainable(model)
        for index, edit in enumerate(edits[variant] for variant in self.variants):
            (directory := output_directory / str(index)).mkdir()
            write_tokenizer(tokenizer, edit, directory)
            # With the export's config.json beside it, the tokenizer loads now as it will for users.
            config = load_config(tokenizer.files.directory, self.base.files.name)
            build_export_config(config, edit).save_pretrained(directory)
            adapted = load_hf_tokenizer(directory)
            metrics = build_vocabulary_metrics(tokenizer, adapted, edit, self.corpus.read_held_out())
            write_json(directory / RESULT_FILE, metrics)
