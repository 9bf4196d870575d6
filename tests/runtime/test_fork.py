import subprocess
import sys

from tests.backend_double import PATIENCE

SCRIPT = """
import os, signal, sys, threading
import numpy as np
from rvit_deploy import BackendError, Encoder

frames = [np.zeros((32, 32, 3), np.uint8)] * 4
encoder = Encoder(sys.argv[1], backend="cpu", threads=2)
expected = encoder.encode_frames(frames).features

# The worker takes this lock for an instant after its last result. Here a thread keeps it across the fork.
held, forked = threading.Event(), threading.Event()
def hold():
    with encoder.pipeline.batcher._changed:
        held.set()
        forked.wait()
threading.Thread(target=hold).start()
held.wait()

if os.fork() == 0:
    signal.alarm(20)
    for call in (lambda: encoder.encode_frames(frames), lambda: encoder.encode_text("a cat")):
        try:
            call()
        except BackendError as error:
            print("fork" in str(error))
    with Encoder(sys.argv[1], backend="cpu", threads=2) as own:
        encoder.close()
        del encoder
        print(np.allclose(own.encode_frames(frames).features, expected, atol=1e-5))
    sys.exit()
forked.set()
print(os.wait()[1], np.allclose(encoder.encode_frames(frames).features, expected, atol=1e-5))
"""


def test_a_child_forked_while_the_queue_is_locked_neither_hangs_nor_harms_its_parent(residual_bundle):
    command = [sys.executable, "-c", SCRIPT, residual_bundle]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=PATIENCE)
    assert result.stdout.split() == ["True", "True", "True", "0", "True"]
