"""Timing a whole model with and without its winners."""

import contextlib
import statistics
import time
from collections.abc import Iterator

from sparta_tune.model.patch import patch_of
from sparta_tune.model.survey import Survey

_SECONDS = 1.0
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 200


def measure_speedup(survey: Survey, seconds_left: float) -> float:
    """Dense time over tuned time: the two in turn, each after a warm-up, by their medians."""
    start = time.monotonic()
    dense, tuned = [], []
    with survey.sample.undisturbed():
        for done in range(_MOST_ROUNDS):
            with _untuned(survey):
                dense.append(_seconds(survey))
            tuned.append(_seconds(survey))
            spent = time.monotonic() - start
            if spent > seconds_left or (done >= _LEAST_ROUNDS and spent > _SECONDS):
                break
    return statistics.median(dense[1:] or dense) / statistics.median(tuned[1:] or tuned)


@contextlib.contextmanager
def _untuned(survey: Survey) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for patch in filter(None, map(patch_of, survey.model.modules())):
            stack.callback(patch.switch, patch.operators)
            patch.switch(None)
        for slot in (slot for site in survey.sites for slot in site.operator.slots):
            stack.callback(slot.set_bindings, slot.bindings)
            slot.set_bindings(())
        yield


def _seconds(survey: Survey) -> float:
    survey.sample.run()
    return survey.sample.seconds
