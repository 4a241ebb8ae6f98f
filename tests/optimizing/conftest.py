import random

import pytest

from sparta_tune.model import Report
from sparta_tune.optimizing import prices, search, serving
from tests.cli.helpers import cli  # noqa: F401


@pytest.fixture(autouse=True)
def short(monkeypatch, tmp_path):
    """Steps end a round, and never the clock."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sparta_tune.pruning.structure.anatomy.has_bfloat16", lambda _: True)  # everywhere
    for name, value in {"_MOST_ROUNDS": 3, "_MOST_STEPS": 4, "_MOST_SENSED": 4}.items():
        monkeypatch.setattr(search, name, value)


@pytest.fixture
def no_kernels(monkeypatch):
    """Tuning binds nothing, and says that a model is the faster the more zeros it has. Gives its calls."""
    calls = []

    def tune(model, sample, **options):
        calls.append((model, sample, options))
        weights = [weight for weight in model.parameters() if weight.ndim == 2]
        return Report(
            [], speedup=2 * sum(w.numel() for w in weights) / sum(int((w != 0).sum()) for w in weights)
        )

    monkeypatch.setattr(serving, "tune", tune)
    monkeypatch.setattr(prices, "_timed", lambda *_: None)
    return calls


def sentences(count, seed=0):
    chance = random.Random(seed)
    return [" ".join(f"w{chance.randrange(49)}" for _ in range(chance.randint(4, 7))) for _ in range(count)]
