import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With RVIT_REQUIRE_ALL=1, a test that skips for want of a program or a model fails."""
    report = yield
    if report.skipped and os.environ.get("RVIT_REQUIRE_ALL") == "1":
        report.outcome = "failed"
        report.longrepr = f"RVIT_REQUIRE_ALL=1 allows no skip. {report.longrepr[-1]}"
    return report
