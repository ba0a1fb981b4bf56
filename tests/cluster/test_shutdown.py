"""A command ends cleanly: it stops only its own processes and prints no warning."""

import subprocess
import sys

from tests.support.processes import COMMAND

# A subprocess, because another test module may leave this process connected to Ray.
RAY_WITH_LOG_READER = """
import pathlib, subprocess, psutil
from vocab_ray.cluster.connection import Cluster

with Cluster("local") as cluster:
    node = cluster.connect()._private.worker._global_node
    ray_processes = psutil.Process().children(recursive=True)
    with pathlib.Path(node.get_logs_dir_path(), "raylet.out").open() as log_file:
        reader = subprocess.Popen(["sleep", "60"], stdin=log_file)
try:
    assert reader.poll() is None
    _, alive = psutil.wait_procs(ray_processes, timeout=2)
    commands = [" ".join(process.cmdline()) for process in alive if process.status() != psutil.STATUS_ZOMBIE]
    # tqdm's lock starts Python's own resource tracker.
    assert ray_processes and all("resource_tracker" in command for command in commands), commands
finally:
    reader.kill()
"""


def test_stopping_ray_spares_a_process_that_has_its_log_open():
    result = subprocess.run([sys.executable, "-c", RAY_WITH_LOG_READER], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_a_successful_command_prints_no_warning(write_table):
    predictions = write_table([{"source": "a b c", "summary": "a b", "prediction": "a"}])
    arguments = ["score", "--predictions", predictions, "--metrics", "rouge_l"]
    assert "Warning" not in subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, check=True).stderr
