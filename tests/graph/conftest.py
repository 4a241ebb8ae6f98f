import logging

import pytest


@pytest.fixture(autouse=True)
def no_trace_logs():
    """Pytest would collect Dynamo's structured trace, whose records are slow and hold on to models."""
    logging.disable(logging.DEBUG)
    yield
    logging.disable(logging.NOTSET)


@pytest.fixture(autouse=True)
def footprint_on_each_call(monkeypatch):
    """So that a test's changes meet the quick check, as they would in a server."""
    monkeypatch.setattr("sparta_tune.graph.trace._PAUSE", 0)
