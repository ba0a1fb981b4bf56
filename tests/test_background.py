"""The helper process follows the state of a long-lived Python caller."""

import subprocess
import sys

CALLER = """
import os, pathlib, sys
from vocab_ray.background import submit_background_call

sys.path.append(pathlib.Path(".."))
os.environ["TEST_VARIABLE"] = "set"
os.chdir(sys.argv[1])
assert submit_background_call(os.getenv, "TEST_VARIABLE").result() == "set"
os.chdir("..")
os.rmdir(sys.argv[1])
del os.environ["TEST_VARIABLE"]
assert submit_background_call(os.getenv, "TEST_VARIABLE").result() is None
assert submit_background_call(os.getcwd).result()
helper_pid = submit_background_call(os.getpid).result()
if not (child_pid := os.fork()):
    os._exit(submit_background_call(os.getpid).result(timeout=60) == helper_pid)
assert os.waitpid(child_pid, 0)[1] == 0
"""


def test_helper_survives_changes_of_path_environment_directory_and_a_fork(tmp_path):
    (working_directory := tmp_path / "deleted").mkdir()
    result = subprocess.run([sys.executable, "-c", CALLER, working_directory], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
