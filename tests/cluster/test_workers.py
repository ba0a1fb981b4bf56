"""Two real Ray Train workers against one."""

import os
import signal
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.support.training_jobs import make_job, read_training_curve, replace_rows_with_examples
from vocab_ray.cluster.executor import Executor
from vocab_ray.cluster.train import WorkerGroup
from vocab_ray.errors import VocabRayError
from vocab_ray.train.checkpoint import TrainingState
from vocab_ray.train.trainer import run_training_job
from vocab_ray.train.zero import _restrict_unpickling


def train_on_two_workers(cluster, jobs, storage):
    """One start of Ray Train for several jobs. In the first, a worker dies once after a checkpoint."""
    kill_marker = storage / "died"

    def run_worker(report):
        report(os.getpid())
        import deepspeed

        from vocab_ray.train import parallelize, trainer

        compute_multiplier, initialize = trainer.compute_lr_multiplier, deepspeed.initialize

        def initialize_with_forced_sharding(config, **arguments):
            # ZeRO-3 never lets go of a small model's parameters.
            limits = ("param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size")
            config["zero_optimization"] |= {f"stage3_{name}": 0 for name in limits}
            return initialize(config=config, **arguments)

        def interrupt_training(_):
            raise KeyboardInterrupt

        def kill_rank_once(step, steps):
            if step == 15 and parallelize.get_rank() == 1 and not kill_marker.exists():
                kill_marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return compute_multiplier(step, steps)

        trainer.compute_lr_multiplier, deepspeed.initialize = kill_rank_once, initialize_with_forced_sharding
        for job in jobs:
            # Every stage resumes from its own checkpoint format.
            with suppress(KeyboardInterrupt):
                trainer.run_training_job(job, interrupt_training)
            torch.distributed.barrier()  # rank 0 has written the state
            trainer.run_training_job(job)

    worker_pids, group = [], WorkerGroup(size=2, use_gpu=False, storage_directory=storage / "ray")
    Executor(cluster).train(run_worker, group, worker_pids.append)
    assert len(set(worker_pids)) == 4
    assert kill_marker.exists()


def build_variant(job, root, name, **config_changes):
    (root / name).mkdir()
    return replace(job, output_directory=root / name, config=replace(job.config, **config_changes))


def test_every_zero_stage_matches_one_worker_through_a_kill(shared_ray, models, corpus, tmp_path):
    jobs, references = [], []
    for family, stages in {"llama": (3, 1, 2, 0), "qwen2": (0, 2, 3), "gpt2": (0, 3)}.items():
        options = {"training": "distill", "train_tokens": 4096} if family == "gpt2" else {}
        base_job = make_job(models[family], corpus, tmp_path / family, **options)
        if family == "qwen2":  # workers then hold different numbers of scored tokens
            base_job = replace_rows_with_examples(base_job, tmp_path)
        build_job = partial(build_variant, base_job, tmp_path / family)
        single_worker_jobs = {name: build_job(name, optimizer=name) for name in ("muon", "adamw")}
        for job in single_worker_jobs.values():
            run_training_job(job)
        for stage in stages:
            optimizer = "adamw" if (family, stage) in {("llama", 1), ("qwen2", 3)} else "muon"
            jobs.append(build_job(f"zero{stage}", workers=2, zero_stage=stage, optimizer=optimizer))
            references.append(single_worker_jobs[jobs[-1].config.optimizer])
    train_on_two_workers(shared_ray, jobs, tmp_path)
    for job, reference in zip(jobs, references, strict=True):
        for point, expected in zip(read_training_curve(job)[1:], read_training_curve(reference)[1:], strict=True):
            assert point == pytest.approx(expected, rel=1e-4)
        actual, expected = (
            load_file(TrainingState.load(each.output_directory).get_best_weights_path(each.output_directory))
            for each in (job, reference)
        )
        assert actual.keys() == expected.keys()
        assert (actual["input"] - expected["input"]).abs().mean() < 1e-4


def test_more_workers_than_rays_cpus_are_refused(shared_ray, tmp_path, monkeypatch):
    """In a container with a CPU quota, Ray has fewer CPUs than `os.cpu_count` reports."""
    monkeypatch.setattr(os, "cpu_count", lambda: 4096)
    group = WorkerGroup(size=4096, use_gpu=False, storage_directory=tmp_path)
    with pytest.raises(VocabRayError, match="Training needs 4096 × 1 CPU"):
        Executor(shared_ray).train(print, group, print)


def test_a_zero_checkpoint_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    torch.save({"module": Payload()}, tmp_path / "checkpoint.pt")
    from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine

    with pytest.raises(VocabRayError, match="objects other than tensors"), _restrict_unpickling():
        TorchCheckpointEngine().load(str(tmp_path / "checkpoint.pt"))
    assert not (tmp_path / "executed").exists()
