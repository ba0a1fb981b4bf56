"""A run that meets a full disk, or is killed, in each of its stages."""

import errno
import os
from unittest import mock

import pytest
from safetensors import SafetensorError

import vocab_ray
from tests.support.training_jobs import TINY_RUN
from vocab_ray.cli.main import run_cli
from vocab_ray.storage.stage_cache import StageCache


def test_a_fault_in_every_stage_loses_nothing_finished(models, corpus, tmp_path):
    """Each stage is stopped once after writing its files, which is when they most look finished."""
    expected = vocab_ray.adapt(models["gpt2"], corpus, tmp_path / "whole", **TINY_RUN)
    write_record, attempts = StageCache._write_record, []

    def interrupt_once(self, name, stage, **options):
        attempts.append(name)
        if attempts.count(name) == 1:
            raise KeyboardInterrupt
        write_record(self, name, stage, **options)

    with mock.patch.object(StageCache, "_write_record", interrupt_once):
        while True:
            try:
                metrics = vocab_ray.adapt(models["gpt2"], corpus, tmp_path / "run", **TINY_RUN)
                break
            except KeyboardInterrupt:
                assert not (tmp_path / "run" / "report.html").exists()
    assert len(attempts) == 2 * len(set(attempts)) >= 20
    assert metrics["bits_per_byte"] == expected["bits_per_byte"]


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
        SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)"),
    ],
)
def test_a_full_disk_gets_one_sentence(models, corpus, tmp_path, capsys, error):
    with mock.patch("vocab_ray.pipeline.stages.corpus.write_corpus", side_effect=error):
        assert run_cli(["adapt", f"--model={models['gpt2']}", f"--corpus={corpus}", f"--out={tmp_path}"]) == 2
    assert "disk is full" in capsys.readouterr().err
