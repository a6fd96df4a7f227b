import pytest

from tensorkeep import executor
from tensorkeep.runtime.config import settings


@pytest.fixture(autouse=True)
def fresh_runtime(monkeypatch):
    """Each test meets a runtime that has not started."""
    monkeypatch.setattr(settings, "PROCESS", settings.Settings())
    monkeypatch.setattr(executor, "_process_limits", executor.Limits())
