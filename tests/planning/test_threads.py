import subprocess
import sys

import pytest

# BLAS's threads spin for a while after each job, on the cores that the model needs.
WAKINGS = """
import os, pathlib, time
import numpy as np
from rvit_deploy.planning import Planner
from rvit_deploy.planning.adaptive import AdaptiveSchedule

def switches():
    while True:
        tasks = [task for task in pathlib.Path("/proc/self/task").iterdir() if int(task.name) != os.getpid()]
        statuses = [(task / "status").read_text() for task in tasks]
        if all("(sleeping)" in status for status in statuses):
            return [line for status in statuses for line in status.splitlines() if "ctxt_switches" in line]
        time.sleep(0.05)

planner = Planner(grid=14, kept=29, p_encoder="cached", keep="change")
schedule = AdaptiveSchedule(planner, fps=3, budget=0.5, look_ahead=64)
before = switches()
for pixels in np.random.default_rng(0).integers(0, 256, (70, 224, 224, 3), np.uint8):
    schedule.add(pixels)
schedule.decide(everything=True)
print(switches() == before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_planning_wakes_no_other_thread():
    result = subprocess.run([sys.executable, "-c", WAKINGS], capture_output=True, text=True, timeout=120)
    assert result.stdout == "True\n", result.stderr
