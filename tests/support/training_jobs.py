"""A training job as `adapt` prepares it."""

import shutil
from dataclasses import replace

import numpy as np

from vocab_ray.cluster.executor import Executor
from vocab_ray.pipeline.adapt import read_corpora, select_vocabularies
from vocab_ray.pipeline.config import resolve_adapt_inputs
from vocab_ray.pipeline.stages.base import StageRunner
from vocab_ray.pipeline.training_inputs import prepare_training
from vocab_ray.storage.output_directory import lock_output_directory
from vocab_ray.storage.stage_cache import StageCache
from vocab_ray.train.checkpoint import TrainingState
from vocab_ray.train.job import SEQUENCES_FILE
from vocab_ray.train.packing import build_example_rows

TINY_RUN = {
    "budget": 100,
    "train_tokens": 8192,
    "batch_tokens": 256,
    "context": 64,
    "eval_tokens": 1500,
    "lora_rank": 4,
}


def make_job(model, corpus, directory, **options):
    inputs = resolve_adapt_inputs(model, corpus, directory / "run", TINY_RUN | {"training": "next-token"} | options)
    with lock_output_directory(inputs.output_directory, "adapt"):
        context = read_corpora(inputs, StageRunner(StageCache(inputs.output_directory), Executor()))
        (vocabulary,) = select_vocabularies(context, [context.config.vocabulary])
        stage = prepare_training(context, vocabulary)[0]
    (directory / "training").mkdir()
    return stage.build_job(directory / "training")


def replace_rows_with_examples(job, directory):
    """Return `job` with four steps of prompt and answer examples, whose lengths differ widely."""
    shutil.copytree(job.dataset_directory, directory / "examples")
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 60, (4 * job.config.rows_per_step, 2))
    examples = [[rng.integers(1, 1000, length).tolist() for length in pair] for pair in lengths]
    np.save(directory / "examples" / SEQUENCES_FILE, build_example_rows(examples))
    return replace(
        job,
        dataset_directory=directory / "examples",
        output_directory=directory / "example-training",
        has_examples=True,
    )


def read_training_curve(job):
    return [
        (point["step"], point["loss"], point["bits_per_byte"])
        for point in TrainingState.load(job.output_directory).curve
    ]
