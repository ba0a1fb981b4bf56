"""The stages that provide general-domain text, for rehearsal and for measuring forgetting."""

from dataclasses import dataclass
from pathlib import Path

from vocab_ray.data.corpus import Corpus
from vocab_ray.metrics.bits_per_byte import split_passages
from vocab_ray.pipeline.stages.base import Placement, Stage, load_tokenizer
from vocab_ray.pipeline.stages.model_stage import ModelStage
from vocab_ray.storage.files import write_json
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.storage.stage_cache import RESULT_FILE
from vocab_ray.train.rehearsal import sample_conversations, sample_prose


@dataclass(frozen=True, kw_only=True)
class SamplingStage(ModelStage):
    """Samples `prose` and `chat` texts from the base model."""

    prose_tokens: int
    chat_tokens: int = 0
    seed: int = 0

    def format_progress(self) -> str:
        return f"Sampling {self.name} text from the base model"

    def run(self, output_directory: Path) -> None:
        tokenizer, model = load_tokenizer(self.base.files), self.base.load_model()
        prose = sample_prose(model, tokenizer, self.prose_tokens, self.seed)
        chat = sample_conversations(model, tokenizer, self.chat_tokens, self.seed)
        write_json(output_directory / RESULT_FILE, {"prose": prose, "chat": chat})


@dataclass(frozen=True, kw_only=True)
class ExcerptStage(Stage):
    """Takes the opening passage of many documents of `--general-corpus`."""

    name: str = "prose"
    model_files: ModelFiles
    corpus: Corpus
    passage_tokens: int
    total_tokens: int

    def get_placement(self) -> Placement:
        return "cpu"

    def run(self, output_directory: Path) -> None:
        batches = self.corpus.sample_training_documents(2**25 + 4 * self.total_tokens)
        documents = [text for batch in batches for text in batch["text"].to_pylist()]
        passages = split_passages(load_tokenizer(self.model_files), documents, self.passage_tokens, self.total_tokens)
        write_json(output_directory / RESULT_FILE, [passage.prefix + passage.continuation for passage in passages])
