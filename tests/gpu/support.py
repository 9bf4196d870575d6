import os
import unittest
from importlib.util import find_spec

import numpy as np

from rvit_deploy.backends import find_gpu
from rvit_deploy.errors import BackendError
from tests.tiny import cosines


def skip(reason, switch):
    if os.environ.get(switch) == "1":
        raise AssertionError(f"{switch}=1 allows no skip. {reason}")
    raise unittest.SkipTest(reason)


def need_modules(*names, switch="RVIT_REQUIRE_ALL"):
    if missing := [name for name in names if find_spec(name) is None]:
        skip(f"needs {', '.join(missing)}", switch)


class GpuTest(unittest.TestCase):
    """A warning from the library fails the test: each says that something fell back or was halved."""

    def setUp(self):
        try:
            self.gpu = find_gpu()
        except BackendError as error:
            skip(f"needs a GPU: {error}", "RVIT_REQUIRE_GPU")
        self.enterContext(self.assertNoLogs("rvit_deploy.backends", "WARNING"))

    def check_features(self, found, expected, precision):
        if precision == "fp32":
            np.testing.assert_allclose(found, expected, atol=2e-4)
        worst = cosines(found, expected).min()
        assert worst >= 0.999, worst
