"""Training and CUDA graphs, with CPU tensors that count as a GPU's, and kernels on the emulated GPU."""

import contextlib
import copy
import ctypes
import gc
import sys
import types
import warnings

import pytest
import torch
from torch.nn.functional import linear
from torch.nn.utils import prune

import sparta_tune
import sparta_tune.model  # now, so that `gpu` finds its modules
from sparta_tune.masks import Mask
from sparta_tune.runtime import marks, validity
from sparta_tune.runtime.weights import dense
from tests.cuda import scenarios
from tests.cuda.emulator import needs_compiler

pytestmark = [pytest.mark.cuda_host, needs_compiler]


@pytest.fixture
def gpu(emulated, monkeypatch):
    """Lists in `waits` what would wait for a GPU, and so would fail in a capture. `capture()` begins one."""
    state = types.SimpleNamespace(waits=[], capturing=False, device=emulated)

    def waiting(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: state.waits.append(name) or real(*args))

    for module in [module for name, module in sys.modules.items() if name.startswith("sparta_tune.")]:
        if "is_queued" in vars(module):
            monkeypatch.setattr(module, "is_queued", lambda tensor: True)
    for owner, name in [
        (dense, "nonzeros"),
        (emulated, "upload"),
        (torch, "from_numpy"),
        (Mask, "to_dense"),
    ]:
        waiting(owner, name)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.capturing)

    @contextlib.contextmanager
    def capture():
        state.waits.clear()
        state.capturing = True
        yield
        state.capturing = False
        assert not state.waits

    state.capture = capture
    return state


def memory(tensor):
    """The tensor's memory, which torch does not see written through this."""
    raw = (ctypes.c_char * tensor.nbytes).from_address(validity.read_address(tensor))
    return torch.frombuffer(raw, dtype=tensor.dtype).view(tensor.shape)


class Training:
    def __init__(self, given=False, sparse=True, optimizer=torch.optim.SGD, **settings):
        self.layer, self.keep = scenarios.pruned_linear("cpu", 48)
        self.x = torch.randn(16, 48, dtype=scenarios.DTYPE, requires_grad=True)
        options = {"backward": True, "max_trials": 3} if sparse else {"time_budget": 1e-9}
        masks = {"": self.keep} if given else None
        report = sparta_tune.tune(self.layer, self.x, masks=masks, algo="grid", **options)
        assert {layer.kernel != "dense" for layer in report.layers} == {sparse}
        self.given, self.optimizer = given, optimizer([self.layer.weight], lr=0.1, **settings)

    def check(self, mask=True):
        """One forward pass, against dense on the parameter's present memory."""
        y, own = self.layer(self.x), self.memory().double() * mask
        scenarios.assert_close(y, linear(self.x.double(), own, self.layer.bias.double()))
        return y

    def memory(self):
        return memory(self.layer.weight)

    def steps(self, count, update=True):
        for _ in range(count):
            self.optimizer.zero_grad()
            self.check(self.keep if self.given else True).square().mean().backward()
            if update:
                self.optimizer.step()


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("given", [False, True])
def test_a_training_step_uploads_nothing_and_counts_at_most_once(gpu, given, sparse):
    training = Training(given, sparse)
    training.steps(4)
    gpu.waits.clear()
    gpu.device.api.launches = []
    training.steps(3)
    assert gpu.waits == ["nonzeros"] * 3
    assert bool(gpu.device.api.launches) == sparse
    assert not training.layer.weight.grad[~training.keep].any()


@pytest.mark.parametrize("when", ["before the step", "after the step", "in a hook"])
def test_regrowth_late_in_training_is_counted_and_runs_dense(gpu, when):
    training = Training()
    training.steps(6)

    def regrow(*_):
        training.layer.weight.data.add_(0.5)

    if when == "in a hook":
        training.optimizer.register_step_post_hook(regrow)
    training.steps(1, update=False)
    for action in [regrow, training.optimizer.step][:: -1 if when == "after the step" else 1]:
        if action is not regrow or when != "in a hook":
            action()
    with pytest.warns(UserWarning, match="so it runs dense"):
        training.check()


def test_pruning_again_under_the_same_optimizer_runs_dense(gpu):
    training = Training(momentum=0.9)
    training.steps(6)
    training.layer.weight.data[:, :16] = 0
    sparta_tune.tune(training.layer, training.x, algo="grid", max_trials=3)
    with pytest.warns(UserWarning, match="so it runs dense"):
        training.steps(3)
    assert training.layer.weight[:, :16].any()


def test_a_nan_loss_gives_nan_weights_and_a_checkpoint_brings_the_kernels_back(gpu):
    training = Training()
    training.steps(6)
    layer, saved = training.layer, copy.deepcopy(training.layer.state_dict())
    (layer(training.x).sum() * torch.nan).backward()
    torch.nn.utils.clip_grad_norm_(layer.weight, 1)
    training.optimizer.step()
    with pytest.warns(UserWarning, match="so it runs dense"):
        assert layer(training.x).isnan().all()
    layer.load_state_dict(saved)
    gpu.device.api.launches = []
    training.steps(1)
    assert gpu.device.api.launches


def test_a_given_mask_applies_whatever_a_step_writes(gpu):
    training = Training(given=True)
    training.steps(6)
    training.layer.weight.grad.fill_(1)
    training.optimizer.step()
    training.steps(2)


@pytest.mark.parametrize("update", [True, False], ids=["whole step", "graphed callable"])
@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("given", [False, True])
def test_the_fourth_step_can_be_captured_and_validation_follows_its_replays(gpu, given, sparse, update):
    training = Training(given, sparse)
    training.steps(3, update)
    with gpu.capture():
        training.memory().mul_(-2)  # Only a capture that packs the weight itself can know of this.
        training.steps(1, update)
    for _ in range(2):
        training.memory().mul_(-0.7)
        with torch.no_grad():
            training.check()


def test_validation_follows_an_optimizer_that_is_captured_alone(gpu):
    training = Training()
    training.steps(3)
    with gpu.capture():
        training.optimizer.step()
    with torch.no_grad():
        training.check()
        training.memory().mul_(-2)
        training.check()


@pytest.mark.parametrize("sparse", [True, False])
def test_a_captured_step_masks_its_gradient_only_while_the_zeros_stay(gpu, sparse):
    training = Training(sparse=sparse)
    training.steps(3)
    for is_regrown in (False, True):
        training.memory().add_(0.1 * is_regrown)
        with gpu.capture():
            training.steps(1, update=False)
        assert training.layer.weight.grad[~training.keep].any() == is_regrown


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("given", [False, True])
@torch.no_grad()
def test_a_capture_of_inference_reads_the_weight_itself(gpu, given, sparse):
    """What is written behind torch's back shows what a replay would make of later values."""
    training = Training(given, sparse)
    training.check()
    gpu.device.api.launches = []
    with gpu.capture():
        training.memory().add_(0.1)
        training.layer.bias.add_(1)
        training.check(training.keep if given else True)
    assert bool(gpu.device.api.launches) == (given and sparse)


@pytest.mark.parametrize("kind", ["csr", "pruning hook"])
@torch.no_grad()
def test_a_capture_follows_a_compressed_or_computed_weight(gpu, kind):
    layer, keep = scenarios.pruned_linear("cpu", 48)
    x, dense = torch.randn(16, 48, dtype=scenarios.DTYPE), layer.weight.double()
    if kind == "csr":
        layer = sparta_tune.nn.CsrLinear(layer.weight.to_sparse(), layer.bias)
    else:
        prune.custom_from_mask(layer, "weight", keep)
    sparta_tune.tune(layer, x, algo="grid", max_trials=3)
    layer(x)
    with gpu.capture():
        memory(layer.weight if kind == "csr" else layer.weight_orig).mul_(-2)
        scenarios.assert_close(layer(x), linear(x.double(), -2 * dense, layer.bias.double()))


@pytest.mark.parametrize("merged", ["within the mask", "everywhere"])
@torch.no_grad()
def test_a_write_through_data_is_seen_where_no_mark_can_be_put(gpu, monkeypatch, merged):
    monkeypatch.setattr(marks, "_writes_in_place", lambda device: False)
    training = Training()
    training.check()
    assert not validity.is_copy_on_write(training.layer.weight)
    training.layer.weight.data += 0.1 if merged == "everywhere" else 0.1 * training.keep
    with warnings.catch_warnings(action="ignore"):
        training.check()


@torch.no_grad()
def test_an_unchanged_weight_costs_no_wait_even_beside_its_state_dict(gpu):
    training = Training()
    state = training.layer.state_dict()
    state["weight"].mul_(2)
    for _ in range(20):
        training.check()
    gpu.waits.clear()
    training.check()
    assert not gpu.waits


def test_a_marked_parameter_waits_for_other_streams_before_it_is_freed(gpu, monkeypatch):
    gc.collect()
    waited = []
    monkeypatch.setattr(marks, "_wait_for_readers", waited.append)
    parameter = torch.nn.Parameter(torch.ones(4))
    validity.Watcher().look(parameter)
    view = parameter.data[1:]
    del parameter
    assert not waited
    del view
    assert len(waited) == 1
