import pytest

from harness.evaluation.closed_loop.caller_pool import create_in_process_pool
from harness.jobs.execution_config import ExecutionConfig


@pytest.fixture
def in_process_pool(monkeypatch):
    """Run every job's units in this process, which saves the workers' start-up time."""
    monkeypatch.setattr(ExecutionConfig, "create_pool", lambda *_: create_in_process_pool())
