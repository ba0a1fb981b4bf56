import errno
import traceback

import pytest
import torch

import vocab_ray
from vocab_ray.cli.main import run_cli
from vocab_ray.errors import DEBUG_VARIABLE, VocabRayError, translate_errors


def capture_cpu_allocator_error():
    with pytest.raises(RuntimeError) as error:
        torch.empty(2**60, dtype=torch.uint8)  # beyond the address space, so nothing is allocated
    return error.value


def wrap_error(cause):
    error = OSError("Unable to load weights")
    error.__cause__ = cause
    return error


MEMORY_ERRORS = [
    MemoryError(),
    torch.OutOfMemoryError("CUDA out of memory"),
    capture_cpu_allocator_error(),
    OSError(errno.ENOMEM, "Cannot allocate memory"),
    wrap_error(MemoryError()),
]


def patch_score_to_raise(monkeypatch, error):
    def score(**_):
        with translate_errors("The weights do not load"):
            raise error

    monkeypatch.setattr(vocab_ray, "score", score)


def test_translate_errors_keeps_first_line_and_advice():
    with pytest.raises(VocabRayError, match=r"^Cannot read x: bad header; retry\.$"):  # noqa: SIM117
        with translate_errors("Cannot read x", advice="retry"):
            raise ValueError("bad header.\nthe document's text")


@pytest.mark.parametrize(("error", "types"), [(VocabRayError("Stated."), []), (KeyError("bug"), [ValueError])])
def test_translate_errors_propagates_user_errors_and_unlisted_types(error, types):
    with pytest.raises(type(error)) as raised, translate_errors("Cannot read x", *types):
        raise error
    assert raised.value is error


@pytest.mark.parametrize("error", MEMORY_ERRORS, ids=lambda error: type(error).__name__)
def test_cli_reports_out_of_memory_untranslated(monkeypatch, capsys, error):
    monkeypatch.delenv(DEBUG_VARIABLE, raising=False)
    patch_score_to_raise(monkeypatch, error)
    assert run_cli(["score", "--predictions=unused"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("vocab-ray: Out of memory: ")
    assert "do not load" not in line


def test_cli_propagates_unexpected_errors(monkeypatch):
    monkeypatch.setattr(vocab_ray, "score", lambda **_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_cli(["score", "--predictions=unused"])


@pytest.mark.parametrize("is_debug", [False, True])
def test_debug_variable_restores_tracebacks_and_causes(monkeypatch, capsys, is_debug):
    monkeypatch.setenv(DEBUG_VARIABLE, str(int(is_debug)))
    assert run_cli(["sheet", "--predictions=unused", "--out=unused.xlsx", "--seed=-1"]) == 2
    stderr = capsys.readouterr().err
    assert ("Traceback" in stderr) == is_debug
    assert stderr.splitlines()[-1].startswith("vocab-ray: --seed cannot be")
    with pytest.raises(VocabRayError) as error:
        vocab_ray.sheet("unused", "unused.xlsx", seed=-1)
    assert ("ValidationError" in "".join(traceback.format_exception(error.value))) == is_debug
