import importlib.util
import os
from collections import Counter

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

# The tests start many processes, on cores that are already busy. Each would compile the package
# again, and start threads that only spin.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("OMP_NUM_THREADS", "1")

# A server that a test has stopped would be asked again for a minute.
os.environ["TENSORKEEP_RETRY_SECONDS"] = "2"


@pytest.fixture
def small_blocks(monkeypatch):
    """Make tiny tensors take the paths of large ones: several blocks, chunks and edge padding."""
    monkeypatch.setattr("tensorkeep.regions.BLOCK_BYTES", 96)
    monkeypatch.setattr("tensorkeep.formats.native.writer.PACK_BELOW_BYTES", 48)


def pytest_runtest_setup(item):
    """Skip a test marked `gpu(backend)` if that backend has no GPU, and record the reason."""
    if (marker := item.get_closest_marker("gpu")) and (reason := _missing_gpu(*marker.args)):
        item.user_properties.append(("missing_gpu", reason))  # These also reach xdist's controller.
        pytest.skip(reason)


def _missing_gpu(backend=None):
    from tensorkeep.runtime.devices import backends

    if backends.gpu_backend() is backends.NUMPY:  # With no driver, this imports no framework.
        return "no GPU"
    if backend and not (
        importlib.util.find_spec(backend) and backends.backend_named(backend).gpus()
    ):
        return f"no GPU that {backend} can use"
    return None


def _skips(reporter):
    """Count the skipped tests by the GPU that they lack. Any other skip counts under None."""
    skipped = reporter.stats.get("skipped", [])
    return Counter(
        dict(getattr(each, "user_properties", ())).get("missing_gpu") for each in skipped
    )


def pytest_terminal_summary(terminalreporter):
    for reason, count in _skips(terminalreporter).items():
        if reason is not None:
            tests = "1 GPU test was" if count == 1 else f"{count} GPU tests were"
            terminalreporter.write_line(f"{tests} not run: {reason}", yellow=True)


def pytest_sessionfinish(session):
    """With TENSORKEEP_NO_SKIPS set, as in CI, any skip but one for lack of a GPU fails the run."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("TENSORKEEP_NO_SKIPS") and _skips(reporter)[None]:
        reporter.write_line("\nTests were skipped, and TENSORKEEP_NO_SKIPS is set.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
