"""A sample that holds state is as it was afterwards, and each run starts from that state."""

import collections
import dataclasses
import random

import numpy as np
import pytest
import torch
from torch import nn

import sparta_tune
from tests.model.winners import close, mlp, pruned, run_sparse, seed, tuned, with_twin

X = torch.randn(8, 24, generator=torch.Generator().manual_seed(1))


class State:
    def __init__(self):
        self.steps, self.total, self.recent = 0, torch.zeros(17), collections.deque([X], 2)


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, met = mlp(), []
        self.note, self.met = met.append, lambda: met

    def forward(self, x, state, history, table):
        self.note((state.steps, float(state.total.sum()), len(state.recent), len(history), float(table)))
        y = self.layers(x)
        state.steps, state.last = state.steps + 1, y
        state.total += 1
        state.recent.append(y)
        history.append(y)
        table.add_(1)
        return y


@pytest.mark.parametrize("form", ["tuple", "mapping", "function"])
@pytest.mark.parametrize("fails", [False, True])
def test_objects_lists_and_tensors_are_put_back(form, fails):
    model, state, history, table = Streaming(), State(), [], torch.zeros(())
    arguments = {"x": X, "state": state, "history": history, "table": table}
    forms = {"tuple": tuple(arguments.values()), "mapping": arguments, "function": lambda m: m(**arguments)}
    seed(model, forms[form])
    if fails:
        model.register_forward_hook(lambda *_: 1 / 0)
        with pytest.raises(ValueError, match="ZeroDivisionError"):
            sparta_tune.tune(model, forms[form])
    else:
        assert sparta_tune.tune(model, forms[form]).speedup
    assert set(model.met()) == {(0, 0, 1, 0, 0)} and len(model.met()) > 1
    assert (set(vars(state)), state.steps, history) == ({"steps", "total", "recent"}, 0, [])
    assert not state.total.any() and not table and len(state.recent) == 1


def test_an_object_with_slots_is_put_back():
    @dataclasses.dataclass(slots=True)
    class Past:
        rows: torch.Tensor

    class Appending(nn.Sequential):
        def forward(self, past):
            past.rows = torch.cat([past.rows, X])
            return super().forward(past.rows)

    past = Past(X)
    sparta_tune.tune(Appending(mlp()), [past], time_budget=0)
    assert past.rows is X


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("through_function", [False, True])
@torch.no_grad()
def test_a_key_value_cache_continues_as_if_tune_had_not_run(static, through_function):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, **sizes)
    model, ids = transformers.LlamaModel(config).eval(), torch.randint(32, (8, 5))
    pruned(model.layers)
    cache = transformers.StaticCache(config, 8) if static else transformers.DynamicCache(config=config)
    model(ids[:, :4], past_key_values=cache)
    inputs = {"input_ids": ids[:, 4:], "past_key_values": cache}
    sample = (lambda m: m(**inputs)) if through_function else inputs
    seed(model, sample)
    sparta_tune.tune(model, sample)
    assert cache.get_seq_length() == 4
    torch.testing.assert_close(model(**inputs).last_hidden_state, model(ids).last_hidden_state[:, 4:])


class Growing(nn.Module):
    """Its table, its length and its notes only make sense together."""

    def __init__(self):
        super().__init__()
        self.layers, self.length, self.notes = mlp(), 4, {"grown": []}
        self.register_buffer("table", torch.arange(4.0)[:, None])

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table, self.longest = len(x), torch.arange(len(x) * 1.0)[:, None], x
            self.notes["grown"].append(len(x))
        return self.layers(x + self.table[: len(x)] * len(self.notes["grown"]))


@pytest.mark.parametrize("options", [{}, {"precision": "int8"}, {"backward": True}])
def test_the_models_attributes_are_put_back_with_its_buffers(options):
    model, twin = with_twin(Growing())
    tuned(model, X, **options)
    assert (model.length, model.notes, len(model.table)) == (4, {"grown": []}, 4)
    assert not hasattr(model, "longest")
    close(run_sparse(model, X), twin(X), 1e-4)


@pytest.mark.usefixtures("kernels_win")
@pytest.mark.parametrize("fuse", [False, True])
def test_no_random_numbers_are_used_up(fuse):
    def draws():
        return torch.rand(()).item(), np.random.rand(), random.random()

    def seeded():
        torch.manual_seed(5), np.random.seed(5), random.seed(5)

    model = mlp().eval()
    model.register_forward_pre_hook(lambda *_: draws() and None)
    seed(model, X)
    seeded()
    sparta_tune.tune(model, X, fuse=fuse, max_trials=1)
    found = draws()
    seeded()
    assert found == draws()


class Scattered(nn.Module):
    """Its state lies on its class, in a generator, in a plain list, and in a weight too large to copy."""

    calls = 0

    def __init__(self):
        super().__init__()
        self.layers, self.table, self.is_scaled = mlp(), nn.Parameter(torch.ones(24)), True
        self.noise, self.norms = torch.Generator().manual_seed(1), [nn.BatchNorm1d(17)]

    def forward(self, x):
        Scattered.calls += 1
        if not self.is_scaled:
            self.table.data.mul_(2)
            self.is_scaled = True
        return self.norms[0](self.layers(x * self.table + torch.rand(24, generator=self.noise)))


def test_state_outside_the_registered_modules_is_put_back():
    model, twin = with_twin(Scattered())
    calls = Scattered.calls
    tuned(model, X)
    assert (Scattered.calls, model.norms[0].num_batches_tracked) == (calls, 0)
    close(run_sparse(model, X), twin(X), 1e-3)


def test_a_write_that_cannot_be_undone_is_made_once(monkeypatch):
    monkeypatch.setattr("sparta_tune.model.samples.sample._COPIED_PARAMETERS", 0)
    model = Scattered()
    model.is_scaled = False
    tuned(model, X)
    assert model.is_scaled and model.table.tolist() == [2] * 24
