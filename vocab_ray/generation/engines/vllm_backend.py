"""A backend that steps vLLM's `LLMEngine`."""

import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from vocab_ray.errors import VocabRayError, translate_errors
from vocab_ray.generation.engines.interface import SamplingOptions
from vocab_ray.generation.engines.local import FAILED_TOKEN_ID

_MAX_MEMORY_FRACTION = 0.92  # vLLM's default
_ENGINE_PROCESS_BYTES = 3 * 2**29  # its CUDA context is allocated before vLLM measures the free memory
_EXCEPTION_LINE = re.compile(r"^[\w.]*(?:Error|Exception): (.+)", re.MULTILINE)
# vLLM reads these on import. By default it sends usage statistics and listens on the public address.
_ENVIRONMENT_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}


def get_vllm_device() -> str:
    """Return vLLM's device type, or "" if vLLM is absent or built for other hardware."""
    if not find_spec("vllm"):
        return ""
    for name, value in _ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    from vllm.platforms import current_platform

    return current_platform.device_type


def measure_free_memory_fraction(gpu_count: int) -> float:
    """Return the share of each GPU that vLLM can take. It refuses to start unless that share is free."""
    import torch

    memory = map(torch.cuda.mem_get_info, range(max(gpu_count, 1)))
    if (fraction := min((free - _ENGINE_PROCESS_BYTES) / total for free, total in memory)) <= 0:
        raise VocabRayError("vLLM cannot start: other processes hold nearly all of the GPU's memory.")
    return min(fraction, _MAX_MEMORY_FRACTION)


@contextmanager
def _report_startup_errors() -> Iterator[str]:
    """Yield a logging configuration file, and raise the first exception logged under it.

    vLLM's own exception only refers to the log of its engine process, which Ray does not forward.
    """
    with tempfile.TemporaryDirectory() as directory:
        log_path, config_path = Path(directory, "errors.log"), Path(directory, "logging.json")
        handlers = {
            "stream": {"class": "logging.StreamHandler", "stream": os.environ["VLLM_LOGGING_STREAM"]},
            "file": {"class": "logging.FileHandler", "filename": str(log_path), "level": "ERROR"},
        }
        logger = {"handlers": list(handlers), "level": os.environ["VLLM_LOGGING_LEVEL"].upper(), "propagate": False}
        config = {"version": 1, "disable_existing_loggers": False, "handlers": handlers, "loggers": {"vllm": logger}}
        config_path.write_text(json.dumps(config))
        log_path.touch()
        with translate_errors("vLLM cannot start"):
            try:
                yield os.environ.get("VLLM_LOGGING_CONFIG_PATH", str(config_path))
            except Exception:
                if cause := _EXCEPTION_LINE.search(log_path.read_text(errors="replace")):
                    raise RuntimeError(cause[1]) from None
                raise


class VllmBackend:
    def __init__(
        self,
        directory: Path,
        context_length: int,
        precision: str,
        capacity: int,
        gpu_count: int,
        memory_fraction: float | None,
    ) -> None:
        if (device := get_vllm_device()) == "cuda":
            memory_fraction = memory_fraction or measure_free_memory_fraction(gpu_count)
        from vllm import EngineArgs, LLMEngine
        from vllm.config.logging import LoggingConfig

        self._outputs: dict[str, Any] = {}
        arguments = EngineArgs(
            model=str(directory),
            skip_tokenizer_init=True,
            generation_config="vllm",  # ignore the checkpoint's sampling defaults
            load_format="safetensors",
            dtype=precision,
            max_model_len=context_length,
            max_num_seqs=capacity,
            max_num_batched_tokens=max(8192, capacity) if device == "cuda" else None,  # prefill dominates
            tensor_parallel_size=max(gpu_count, 1),
            enforce_eager=device == "cpu",
            disable_log_stats=True,
            use_tqdm_on_load=False,
            **({"gpu_memory_utilization": memory_fraction} if memory_fraction else {}),
        )
        # On a GPU, vLLM spawns a process that would import and run the user's script again.
        main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            with _report_startup_errors() as config_path:
                arguments.logging_config = LoggingConfig(pylogging_config_file=config_path)
                self._engine = LLMEngine.from_engine_args(arguments)
        finally:
            sys.modules["__main__"] = main_module

    def add(self, key: str, ids: list[int], allowed_ids: list[int], sampling: SamplingOptions) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        parameters = SamplingParams(
            **asdict(sampling) | {"ignore_eos": True},
            allowed_token_ids=allowed_ids or None,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        self._engine.add_request(key, {"prompt_token_ids": ids}, parameters)

    def step(self) -> dict[str, list[int]]:
        self._outputs = {output.request_id: output.outputs[0] for output in self._engine.step()}
        # `step` blocks once nothing is running, so a request that vLLM ends early must end here too.
        return {
            key: [*output.token_ids, *[FAILED_TOKEN_ID] * (output.finish_reason not in (None, "length"))]
            for key, output in self._outputs.items()
        }

    def get_logprobs(self, key: str) -> list[dict[int, float]]:
        return [{index: entry.logprob for index, entry in step.items()} for step in self._outputs[key].logprobs]

    def remove(self, key: str) -> None:
        self._engine.abort_request([key])

    def close(self) -> None:
        self._engine.engine_core.shutdown()
