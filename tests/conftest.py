import os

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support", "tests.formats.conformance")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture
def small_blocks(monkeypatch):
    """Make tiny tensors take the paths of large ones: several blocks, chunks and edge padding."""
    monkeypatch.setattr("tensorkeep.regions.BLOCK_BYTES", 96)
    monkeypatch.setattr("tensorkeep.formats.native.writer.PACK_BELOW_BYTES", 48)


def pytest_sessionfinish(session):
    """With TENSORKEEP_NO_SKIPS set, as it is in CI, a skipped test fails the run."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("TENSORKEEP_NO_SKIPS") and reporter.stats.get("skipped"):
        reporter.write_line("\nTests were skipped, and TENSORKEEP_NO_SKIPS is set.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
