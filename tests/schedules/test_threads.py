import os
import subprocess
import sys

import pytest

# BLAS's threads spin for a while after each job, on the cores that the model needs.
WAKINGS = """
import os, pathlib, time
import numpy as np
from rvit_deploy.schedules import Row
from rvit_deploy.schedules.quality import QualitySchedule, Target

def switches():
    while True:
        tasks = [task for task in pathlib.Path("/proc/self/task").iterdir() if int(task.name) != os.getpid()]
        statuses = [(task / "status").read_text() for task in tasks]
        if all("(sleeping)" in status for status in statuses):
            return [line for status in statuses for line in status.splitlines() if "ctxt_switches" in line]
        time.sleep(0.05)

class Passes:
    def put(self, frame):
        row = np.resize(frame.inputs["pixels"], 1152).astype(np.float32)
        return Row.known("I", row / np.linalg.norm(row)).feature
    flush = bool

quality = QualitySchedule(Passes(), Target(fps=3, allowed_error=0.001, scale=0.07))
before = switches()
for pixels in np.random.default_rng(0).integers(0, 256, (70, 224, 224, 3), np.uint8):
    quality.add(pixels)
quality.finish()
print(switches() == before)
np.ones((512, 512)) @ np.ones((512, 512))  # this does wake them, which shows that the check can fail
print(switches() == before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_planning_wakes_no_other_thread():
    two = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "2")  # the suite sets one
    command = [sys.executable, "-c", WAKINGS]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | two)
    if result.stdout == "True\nTrue\n":
        pytest.skip("needs a BLAS with threads, and two cores")
    assert result.stdout == "True\nFalse\n", result.stderr
