"""Training and CUDA graphs, with CPU tensors that count as a GPU's, and kernels on the emulated GPU."""

import contextlib
import ctypes
import gc
import sys
import types

import pytest
import torch
from torch.nn.functional import linear

import sparta_tune
import sparta_tune.model  # now, so that `gpu` finds its modules
from sparta_tune.masks import Mask
from sparta_tune.runtime import steps, weight, writes
from sparta_tune.torch_internals import matmul_precision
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
        (weight, "nonzeros"),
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


class Training:
    def __init__(self, given=False, sparse=True, optimizer=torch.optim.SGD):
        self.layer, self.keep = scenarios.pruned_linear("cpu", 48)
        self.x = torch.randn(16, 48, dtype=scenarios.DTYPE, requires_grad=True)
        options = {"backward": True, "max_trials": 3} if sparse else {"time_budget": 1e-9}
        masks = {"": self.keep} if given else None
        report = sparta_tune.tune(self.layer, self.x, masks=masks, algo="grid", **options)
        assert {layer.kernel != "dense" for layer in report.layers} == {sparse}
        self.optimizer = optimizer([self.layer.weight], lr=0.1)

    def check(self, mask=True):
        """One forward pass, against dense on the parameter's present memory."""
        y, own = self.layer(self.x), self.memory().double() * mask
        scenarios.assert_close(y, linear(self.x.double(), own, self.layer.bias.double()))
        return y

    def memory(self):
        """The weight's memory, which torch does not see written through this."""
        own = self.layer.weight
        raw = (ctypes.c_char * own.nbytes).from_address(writes.read_address(own))
        return torch.frombuffer(raw, dtype=own.dtype).view(own.shape)

    def steps(self, count, update=True):
        for _ in range(count):
            self.optimizer.zero_grad()
            self.check(self.keep).square().mean().backward()
            if update:
                self.optimizer.step()


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("given", [False, True])
def test_a_training_step_does_not_wait(gpu, given, sparse):
    training = Training(given, sparse)
    training.steps(steps.COUNTED_STEPS + 1)
    gpu.waits.clear()
    gpu.device.api.launches = []
    training.steps(3)
    assert not gpu.waits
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


def test_a_trusted_step_that_fills_the_zeros_fails_an_assertion_on_the_gpu(gpu):
    training = Training()
    training.steps(6)
    training.layer.weight.grad.fill_(1)
    training.optimizer.step()
    with pytest.raises(RuntimeError, match="became non-zero where it was pruned"):
        training.check()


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


def test_a_capture_of_training_with_no_warm_up_says_so(gpu):
    training = Training()
    training.check()
    gpu.capturing = True
    with pytest.raises(RuntimeError, match="three warm-up steps"):
        training.steps(1)


def test_a_capture_of_inference_packs_nothing(gpu, monkeypatch):
    training = Training()
    with torch.no_grad():
        training.check()
        monkeypatch.setattr(torch.Tensor, "take", None)
        with gpu.capture():
            training.check()
        training.check()


def test_no_mark_is_put_where_torch_would_move_the_storage(gpu, monkeypatch):
    monkeypatch.setattr(writes, "_writes_in_place", lambda device: False)
    watcher, tensor = writes.Watcher(), torch.ones(4)
    token = watcher.look(tensor)
    assert not writes.is_copy_on_write(tensor)
    assert watcher.look(tensor) is token
    monkeypatch.setattr(writes, "read_address", lambda tensor: 64)  # The allocator reuses addresses.
    assert watcher.look(tensor) is not watcher.look(tensor + 1)
    assert watcher.look(tensor) is not watcher.look(tensor.add_(1))


def test_a_marked_parameter_waits_for_other_streams_before_it_is_freed(gpu, monkeypatch):
    gc.collect()
    waited = []
    monkeypatch.setattr(writes, "_wait_for_readers", waited.append)
    parameter = torch.nn.Parameter(torch.ones(4))
    writes.Watcher().look(parameter)
    view = parameter.data[1:]
    del parameter
    assert not waited
    del view
    assert len(waited) == 1


def test_the_shortcut_for_float32_ends_when_tf32_is_switched(gpu, monkeypatch):
    layer, x = scenarios.pruned_linear("cpu", 48)[0].float(), torch.randn(4, 48)
    sparta_tune.tune(layer, x, algo="grid", max_trials=3)
    asked, fits = [], sparta_tune.runtime.layer.Layer._fits
    monkeypatch.setattr("sparta_tune.runtime.layer.Layer._fits", lambda *a: asked.append(1) or fits(*a))
    with torch.no_grad():
        layer(x)
        asked.clear()
        layer(x)
        assert not asked
        before, torch.backends.cuda.matmul.fp32_precision = matmul_precision(), "tf32"
        try:
            layer(x)
        finally:
            torch.backends.cuda.matmul.fp32_precision = before
        assert asked
