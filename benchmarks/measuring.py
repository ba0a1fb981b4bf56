"""Time and peak memory of a whole Python process."""

import subprocess
import sys
from collections.abc import Sequence

# A child's peak starts at its parent's, so the parent must be small.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
_, status, usage = os.wait4(child, 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1e6)
sys.exit(os.waitstatus_to_exitcode(status) not in (0, 3))  # 3 is a failed acceptance check
"""


def measure(arguments: Sequence[str]) -> tuple[float, float]:
    """Seconds, and the peak gigabytes of its largest process."""
    command = [sys.executable, "-S", "-c", _LAUNCHER, sys.executable, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"Failed: {arguments}\n{result.stderr[-2000:]}")
    seconds, peak = map(float, result.stdout.split())
    return seconds, peak
