"""Every GPU check and benchmark, with one JSON file as the result. It needs no download, Ray or MLflow.

python -m benchmarks.gpu_checks gpu-results.json
"""

import argparse
import json
import sys
import time
from pathlib import Path

import pytest


class OutcomeRecorder:
    def __init__(self) -> None:
        self.outcomes: dict[str, str] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.outcomes[report.nodeid.partition("::")[2]] = report.outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    path, start_time, recorder = parser.parse_args().json, time.perf_counter(), OutcomeRecorder()
    status = pytest.main(["-q", "--numprocesses=auto", "--maxprocesses=8", "tests/integration/test_gpu.py"], [recorder])
    from benchmarks.training_speed import measure_contenders  # restricts the visible GPUs on import

    for results in measure_contenders("llama-3.1-8b", step_count=4):
        results |= {"checks": recorder.outcomes, "seconds": round(time.perf_counter() - start_time)}
        path.write_text(json.dumps(results, indent=2))
    sys.exit(status)


if __name__ == "__main__":
    main()
