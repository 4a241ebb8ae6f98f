"""A fused model as a server calls it: at once, in any grad mode, and from several threads."""

import copy
import random
import threading

import pytest
import torch
from torch import nn

import sparta_tune
from sparta_tune.backends.cpu.features import host_features
from tests.graph.test_still_a_model import Block
from tests.model.winners import close, pruned, seed

pytestmark = pytest.mark.usefixtures("kernels_win")
X = torch.randn(4, 18, 24, generator=torch.Generator().manual_seed(1))


def fused(model, x=X, **options):
    """Also gives an untuned twin."""
    model = pruned(model, 0.85).eval()
    twin = copy.deepcopy(model)
    seed(model, x, precision=options.get("precision"))
    sparta_tune.tune(model, x, fuse=True, max_trials=1, **options)
    return model, twin


def is_fused(model):
    regions = sparta_tune.last_call(model).regions
    return regions and "unfused" not in regions.values()


@pytest.mark.parametrize("precision", [None, "int8"])
def test_after_load_the_usual_calls_need_no_trace_and_have_exact_gradients(precision, monkeypatch):
    _, twin = fused(Block(), precision=precision)
    sparta_tune.load(model := copy.deepcopy(twin), X, fuse=True, precision=precision, strict=True)
    monkeypatch.setattr("sparta_tune.graph.capture.Trace.__init__", lambda *_: pytest.fail("traced"))
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        for x in (X, X[:1], X[1:, :11]):
            with mode():
                close(model(x), twin(x), 0.2 if precision else 2e-5)
            assert is_fused(model)
    ours, theirs = (torch.autograd.grad(m(X).sum(), [m.mlp[0].bias, m.norm.weight]) for m in (model, twin))
    close(ours, theirs, 1e-4)
    model.train()(X)
    assert not is_fused(model) and "call eval()" in str(sparta_tune.last_call(model))


@torch.no_grad()
def test_a_new_trace_leaves_other_threads_random_numbers_alone():
    (model, _), done, draws = fused(Block()), threading.Event(), []

    def draw():
        while not done.wait(0.002):
            draws.append((torch.rand((), dtype=torch.float64).item(), random.random()))

    (thread := threading.Thread(target=draw)).start()
    try:
        model(X, offset=1.5)
        done.wait(0.2)
    finally:
        done.set()
        thread.join()
    assert is_fused(model) and all(len(set(each)) == len(draws) for each in zip(*draws, strict=True))


class Careful(Block):
    def forward(self, x):
        y = super().forward(x)[0, :4]
        try:
            return torch.linalg.cholesky(y @ y.T - torch.eye(4))
        except torch.linalg.LinAlgError:
            return y


@torch.no_grad()
def test_except_clauses_and_shallow_copies_work():
    model, twin = fused(Careful())
    close(model(X), twin(X), 1e-3)
    assert is_fused(model)
    close(model(X * 0), twin(X * 0))
    other = copy.copy(model)
    other.factors = twin.factors = [5.0]
    close(other(X), twin(X), 1e-3)
    assert model.factors == [2.0]


@torch.no_grad()
def test_a_norm_is_right_on_a_row_of_equal_values():
    model, twin = fused(nn.Sequential(nn.LayerNorm(24, eps=1e-12), nn.Linear(24, 40)))
    x = X.index_fill(1, torch.tensor(3), 7.3)
    close(model(x), twin(x))
    assert is_fused(model)


@torch.no_grad()
@pytest.mark.skipif(
    not any("vnni" in name for name in host_features()), reason="this chain would be in float32"
)
def test_a_channel_that_no_weight_reads_sets_no_scale():
    layers = nn.Sequential(nn.Linear(24, 40), nn.ReLU(), nn.Linear(40, 8))
    layers[0].weight[:, 7] = 0
    model, _ = fused(layers, precision="int8")
    assert torch.equal(model(X.index_fill(2, torch.tensor(7), 1e6)), model(X))
    assert set(sparta_tune.last_call(model).regions.values()) == {"panels_int8"}


@pytest.mark.parametrize(
    "name",
    [
        "torch._C._dynamo.eval_frame._debug_get_cache_entry_list",
        "torch._C._dynamo.guards.GlobalStateGuard",
        "torch._C._len_torch_function_stack",
        "torch._dynamo.config.record_runtime_overhead",
        "torch._dynamo.convert_frame.fullgraph_capture",
        "torch.autograd.forward_ad._current_level",
    ],
)
@torch.no_grad()
def test_a_missing_private_name_costs_only_its_feature(name, monkeypatch):
    import torch._dynamo.convert_frame

    if "config" in name:
        monkeypatch.delitem(torch._dynamo.config._config, name.rpartition(".")[2])
    else:
        monkeypatch.delattr(name)
    model, twin = fused(Block())
    close(model(X), twin(X))
    assert "dense" not in sparta_tune.last_call(model).layers.values()


class Windows(Block):
    def forward(self, x):
        return super().forward(x.as_strided((len(x) - 1, 2, 24), (x.stride(0), x.stride(0), 1)).mean(1))


@torch.no_grad()
def test_a_slice_keeps_its_own_strides():
    (model, twin), wide = fused(Windows(), X[0]), torch.randn(18, 48)
    close(model(wide[:, :24]), twin(wide[:, :24]))
