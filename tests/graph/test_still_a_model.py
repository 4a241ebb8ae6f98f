"""A fused model gives what torch would, whatever is done to it afterwards."""

import copy
import gc
import inspect
import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import pytest
import torch
from torch import nn

import sparta_tune
from sparta_tune.graph import capture
from tests.graph.bound import fuse, run_fused
from tests.model.winners import close, pruned

SHIFT = 1.0
LIBRARY = ModuleType("library")
LIBRARY.OLD = 1.0


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.Dropout(), nn.Linear(40, 24))
        self.norm, self.factors = nn.LayerNorm(24), [2.0]

    def forward(self, x, offset=0):
        return self.norm(x + self.mlp(x)).sin() * self.factors[-1] + SHIFT + offset


@pytest.fixture
def pair():
    """A fused model, its untuned twin, and an input."""
    model, x = pruned(Block(), 0.85).eval(), torch.randn(70, 24)
    twin = copy.deepcopy(model)
    fuse(model, "chain", x)
    close(run_fused(model, x, regions=1), twin(x))
    return model, twin, x


def swap_norms_parameters(model, _):
    model.norm.weight, model.norm.bias = model.norm.bias, model.norm.weight


def overwrite_and_train(model, x):
    model.mlp[0].weight.data.mul_(2)
    with torch.enable_grad():
        model(x)


CHANGES = {
    "weight": (1, lambda m, _: m.mlp[0].weight.data[3].mul_(-4)),
    "bias": (1, lambda m, _: m.mlp[3].bias.data[::2].add_(1)),
    "norm": (1, lambda m, _: m.norm.weight.detach().numpy().fill(3)),
    "swapped": (1, swap_norms_parameters),
    "replaced": (1, lambda m, _: setattr(m.mlp[0].weight, "data", m.mlp[0].weight * 3)),
    "seen_by_its_layer_first": (1, overwrite_and_train),
    "list": (1, lambda m, _: m.factors.append(3.0)),
    "eps": (0, lambda m, _: setattr(m.norm, "eps", 0.5)),
    "activation": (0, lambda m, _: m.mlp.__setitem__(1, nn.ReLU())),
    "class": (0, lambda m, _: setattr(m.mlp[1], "__class__", nn.Tanh)),
    "training": (0, lambda m, _: m.train()),
    "hook": (0, lambda m, _: m.mlp[1].register_forward_hook(lambda _, __, y: y + 1)),
    "pre_hook": (0, lambda m, _: m.mlp[3].register_forward_pre_hook(lambda _, args: args[0] * 2)),
}


@torch.no_grad()
def test_every_change_shows_in_the_next_call(pair, subtests):
    original, original_twin, x = pair
    for name, (regions, change) in CHANGES.items():
        with subtests.test(name):
            model, twin = (copy.deepcopy(m) for m in (original, original_twin))
            before = [run_fused(model, x, regions=1) for _ in range(2)][-1]
            change(model, x), change(twin, x)
            torch.manual_seed(1)
            found = run_fused(model, x, regions=regions)
            torch.manual_seed(1)
            close(found, twin(x))
            assert not torch.allclose(found, before)


def test_arguments_globals_and_classes_are_guarded_too(pair, monkeypatch):
    model, twin, x = pair
    for offset in (2, 3, 2.5):
        close(run_fused(model, x, offset, regions=1), twin(x, offset))
    close(run_fused(model, x.T.contiguous().T, regions=1), twin(x))
    monkeypatch.setitem(globals(), "SHIFT", 5.0)
    close(run_fused(model, x, regions=1), twin(x))
    monkeypatch.setattr(Block, "forward", lambda self, x: x.tanh())
    close(run_fused(model, x, regions=0), twin(x))


class Settings:
    aliases = {}  # noqa: RUF012

    def __init__(self):
        self.factor, self.other = 2.0, 3.0

    def __getattribute__(self, name):
        return super().__getattribute__(type(self).aliases.get(name, name))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.settings, self.shift = Settings(), 1.0

    def forward(self, x):
        return x * self.settings.factor * getattr(LIBRARY, "NEW", 1.0) + self.shift


def rename_in_library(patch):
    patch.delattr(LIBRARY, "OLD")
    patch.setattr(LIBRARY, "NEW", 3.0, raising=False)


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(Settings, "aliases", {"factor": "other"}),
        rename_in_library,
        lambda patch: patch.setattr(Scaled.forward, "__code__", (lambda self, x: -x).__code__),
        lambda patch: patch.setattr(Scaled, "shift", property(lambda self: 7.0), raising=False),
    ],
)
@torch.no_grad()
def test_changes_to_classes_and_libraries_show(change, monkeypatch):
    model, x = pruned(nn.Sequential(Block(), Scaled()), 0.85).eval(), torch.randn(70, 24)
    twin = copy.deepcopy(model)
    fuse(model, "chain", x)
    before = [run_fused(model, x, regions=1) for _ in range(2)][-1]
    assert model.forward.last._seen[1].holds()
    change(monkeypatch)
    close(model(x), twin(x))
    assert not torch.allclose(before, twin(x))


class Shifted(Block):
    local = threading.local()

    def forward(self, x):
        return self.mlp(x) * getattr(self.local, "factor", 1.0) + self.start


@torch.no_grad()
def test_a_threads_own_state_and_an_argument_that_is_a_buffer_are_guarded():
    model, x = pruned(Shifted(), 0.85).eval(), torch.randn(70, 24)
    model.register_buffer("start", torch.randn(70, 24))
    twin = copy.deepcopy(model)
    fuse(model, "chain", model.start)
    for given in (model.start, model.start, x, x):
        close(model(given), twin(given))
    with ThreadPoolExecutor(1, initializer=setattr, initargs=(model.local, "factor", 3.0)) as pool:
        close(*pool.map(torch.no_grad()(lambda each: each(x)), (model, twin)))


def test_new_non_zeros_and_masks_run_unfused(pair):
    model, twin, x = pair
    with torch.no_grad(), pytest.warns(UserWarning, match="now has non-zero weights"):
        for each in (model, twin):
            each.mlp[0].weight.add_(0.1)
        close(run_fused(model, x, regions=0), twin(x))
    model.mlp[0].set_mask(keep := torch.rand(40, 24) < 0.5)
    twin.mlp[0].weight.data.mul_(keep)
    close(run_fused(model, x, regions=0), twin(x))


def test_hooks_gradients_and_autocast_pass_and_leave_it_fused(pair):
    model, twin, x = pair
    seen = []
    for register in (model.mlp[1].register_forward_hook, nn.modules.module.register_module_forward_hook):
        with register(lambda module, _, y: seen.append(y) if isinstance(module, nn.GELU) else None):
            run_fused(model, x, regions=0)
    close(seen, [twin.mlp[:2](x)] * 2)
    close(*(torch.autograd.grad(m(x).sum(), m.mlp[0].bias) for m in (model, twin)))
    with torch.autocast("cpu"):
        close(run_fused(model, x, regions=0), twin(x), 0.05)
    close(run_fused(model, x, regions=1), twin(x))
    assert len(model.forward.traces) == 2
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), torch.no_grad():
        model(torch.randn(5, 23))
    close(run_fused(model, x[None], regions=1), twin(x[None]))


def test_threads_copies_and_saved_models_run_fused(pair):
    model, twin, x = pair
    inputs = [torch.randn(rows, 24) for rows in (2, 17, 70, 300) * 4]
    with ThreadPoolExecutor(4) as pool:
        close(list(pool.map(torch.no_grad()(model), inputs)), [twin(each) for each in inputs])
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model.norm.bias.data.add_(1)
    close(run_fused(loaded, x, regions=1), twin(x))
    assert loaded.state_dict().keys() == twin.state_dict().keys()
    assert inspect.signature(loaded.forward) == inspect.signature(twin.forward)
    weight = weakref.ref(loaded.mlp[0].weight)
    del loaded
    gc.collect(), gc.collect()
    assert weight() is None


@pytest.mark.filterwarnings("ignore:.*left behind", "ignore:.*torch.jit")
def test_torchs_own_tools_see_the_plain_model_and_restore_gives_it_back(pair):
    model, twin, x = pair
    with torch.no_grad():
        close(torch.compile(model, backend="eager", fullgraph=True)(x), twin(x))
        close(torch.export.export(model, (x,)).module()(x), twin(x))
        close(torch.jit.trace(model, x)(x), twin(x))
        close(torch.vmap(model)(x), twin(x))
    sparta_tune.restore(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_traces_are_bounded(pair, monkeypatch):
    model, twin, x = pair
    monkeypatch.setattr(capture, "MOST_TRACES", 2)
    close(run_fused(model, x[None], regions=1), twin(x[None]))
    with pytest.warns(UserWarning, match="traced 2 times"):
        close(run_fused(model, x[None, None], regions=0), twin(x[None, None]))
    close(run_fused(model, x[0], regions=0), twin(x[0]))
    close(run_fused(model, x, regions=1), twin(x))
