import logging

import pytest


@pytest.fixture(autouse=True)
def no_trace_logs():
    """Pytest would collect Dynamo's structured trace, whose records are slow and hold on to models."""
    logging.disable(logging.DEBUG)
    yield
    logging.disable(logging.NOTSET)
