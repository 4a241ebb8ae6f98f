"""The launch code, against a fake at the driver's boundary."""

import contextlib
import gc
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sparta_tune.backends import Unavailable, cuda, open_device
from sparta_tune.backends.cuda import CudaDevice, launch, nvrtc
from sparta_tune.backends.cuda.driver import CudaError, import_bindings
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem
from sparta_tune.tuning import check
from tests.cuda.cases import FAMILIES
from tests.cuda.emulator import H100, EmulatedDevice, FakeDriver, Status, needs_compiler

pytestmark = needs_compiler
CONFIG = {"tile_outs": 128, "tile_rows": 128, "depth": 64, "warps": 4, "stages": 2, "lean": False}


class Layer:
    """A dense 130x20 weight, planned and packed on `device`."""

    def __init__(self, device):
        self.weight, self.x = (torch.randint(-3, 4, (n, 20)).half() for n in (130, 200))
        family, problem = FAMILIES["spmm-block"], Problem("spmm", Mask(torch.ones(130, 20)), torch.half, 200)
        self.module = device.load(device.compile(family.source(problem, CONFIG, device)))
        self.plan = family.plan(problem, CONFIG, device, self.module)
        self.packed = self.plan.pack(self.weight.flatten())

    def __call__(self):
        y = self.plan.run(torch.empty, self.packed, self.x, None)
        assert torch.equal(y.float(), self.x.float() @ self.weight.float().T)
        return y


@pytest.fixture
def device():
    return EmulatedDevice()


def test_geometry_arguments_and_stream(device):
    y = Layer(device)()
    (launched,) = device.api.launches
    assert (launched.name, launched.grid, launched.block) == ("product_block", (4, 1, 1), (128, 1, 1))
    assert launched.shared_bytes == 64 << 10  # Past the 48 KB that a kernel gets without asking.
    assert launched.values[0] == 0
    assert launched.values[-3:] == (0, y.data_ptr(), 200)
    assert launched.stream == 1  # CU_STREAM_LEGACY


def test_a_side_stream_waits_once_for_what_was_packed_on_another(device):
    layer = Layer(device)
    layer()
    assert not device.streams.shared
    device.streams.now = 77
    layer()
    layer()
    assert [launched.stream for launched in device.api.launches] == [1, 77, 77]
    _, panels, columns, *_, weights = device.api.launches[-1].values[:-4]
    assert device.streams.shared == [(address, 0, 77) for address in (panels, columns, weights)]


def test_sharing_waits_for_the_home_stream_and_tells_the_allocator(monkeypatch):
    calls = []
    current = types.SimpleNamespace(wait_stream=lambda other: calls.append(("wait", other)))
    tensor = types.SimpleNamespace(record_stream=lambda stream: calls.append(("record", stream)))
    monkeypatch.setattr(torch.cuda, "current_stream", {3: current}.get)
    launch.Streams(3).share(tensor, "home")
    assert calls == [("wait", "home"), ("record", current)]


@pytest.mark.parametrize("captured", [False, True])
def test_what_a_graph_captured_outlives_its_layer(device, captured, monkeypatch):
    monkeypatch.setattr(launch, "_IN_GRAPHS", set())
    layer = Layer(device)
    device.streams.now = 5
    device.api.capturing = {5} if captured else set()
    layer()
    assert bool(device.streams.shared) != captured  # A capture must not wait on another stream.
    packed = weakref.ref(layer.packed)
    del layer
    gc.collect()
    assert (packed() is not None) == captured


def test_a_repeated_launch_still_notices_a_capture_a_new_weight_and_a_fault(device, monkeypatch):
    monkeypatch.setattr(launch, "_IN_GRAPHS", set())
    layer = Layer(device)
    repacked = layer.plan.pack(layer.weight.flatten())
    device.streams.now = 5
    with device.context.entered():
        layer(), layer()
        first, second = device.api.launches
        assert (first.values[:-4], first.grid, first.stream) == (second.values[:-4], second.grid, 5)
        layer.packed = repacked
        layer()
        assert device.streams.shared[-1] == (repacked.address, 0, 5)
        device.api.capturing = {5}
        layer()
        assert len(launch._IN_GRAPHS) == 3
        device.api.capturing, device.api.sticky = set(), Status.CUDA_ERROR_ILLEGAL_ADDRESS
        with pytest.raises(CudaError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
            layer()


def test_threads_with_no_context_as_in_autograd(device):
    layer = Layer(device)
    with ThreadPoolExecutor(4) as pool:
        left_behind = pool.map(lambda _: (layer(), device.api.context)[1], range(8))
    assert set(left_behind) == {0}


def test_a_second_device_runs_in_its_own_context_and_restores_the_first(device):
    second = Layer(EmulatedDevice(index=1, api=device.api))
    first = Layer(device)
    with device.context.entered():
        first()
        second()
        assert device.api.thread.contexts == [100]


def test_a_binary_is_loaded_once_and_without_nvrtc(device, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    assert Layer(device).module is Layer(device).module


def test_errors_name_the_call_and_the_cause(device):
    module = Layer(device).module
    with pytest.raises(
        Unavailable, match=r"cuModuleLoadData failed with CUDA_ERROR_INVALID_IMAGE.*force=True"
    ):
        device.load(b"not a cubin")
    with pytest.raises(CudaError, match="cuModuleGetFunction failed with CUDA_ERROR_NOT_FOUND"):
        module.launcher("missing", 32)
    with pytest.raises(ValueError, match="needs 300000 bytes of shared memory, and the GPU has 232448"):
        module.launcher("product_block", 32, 300_000)
    with pytest.raises(
        CudaError, match=r"product_block .*CUDA_ERROR_INVALID_VALUE \(3 blocks of 2048 threads"
    ):
        module.launcher("product_block", 2048)(3)
    assert device.healthy()
    assert device.api.context == 0


def test_a_fault_leaves_the_device_unhealthy(device):
    layer = Layer(device)
    device.api.sticky = Status.CUDA_ERROR_ILLEGAL_ADDRESS
    with pytest.raises(CudaError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        layer()
    assert not device.healthy()


@pytest.mark.parametrize(("queued_ms", "flushes"), [(0.002, 2), (0.03, 7)])
def test_timing_is_the_gpus_and_the_flush_outlasts_the_queueing(device, monkeypatch, queued_ms, flushes):
    log, clock = [], iter([0, queued_ms / 1e3])
    event = types.SimpleNamespace(record=lambda: log.append("event"), elapsed_time=lambda end: 0.001)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: log.append("wait"))
    monkeypatch.setattr(torch.Tensor, "sum", lambda tensor: log.append(tensor.nbytes))
    monkeypatch.setattr(cuda.device, "time", types.SimpleNamespace(perf_counter=clock.__next__))
    assert CudaDevice.time(device, lambda: log.append("call"), 2) == [0.001] * 2
    assert log == ["call", *[*[2 * H100.l2_bytes] * flushes, "event", "call", "event"] * 2, "wait"]


@pytest.fixture
def two_gpus(monkeypatch):
    """Torch sees a T4 and, as its current device, an H100."""
    found = [types.SimpleNamespace(name=n, major=a, minor=b) for n, a, b in [("T4", 7, 5), ("H100", 9, 0)]]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", found.__getitem__)
    api = FakeDriver()
    monkeypatch.setattr(cuda, "import_bindings", lambda name: api)
    cuda._open.cache_clear()
    yield api
    cuda._open.cache_clear()


def test_opening_reads_the_device_once(two_gpus):
    device = open_device("cuda")
    assert device is open_device("cuda:1")
    assert (device.torch_device, device.target) == (torch.device("cuda:1"), "sm_90")
    assert device.signature == {"device": "H100", "multiprocessors": 132}
    assert device.compiler().startswith("NVRTC ")


def test_what_is_missing_is_named(two_gpus, monkeypatch):
    with pytest.raises(Unavailable, match=r"need sm_80 \(Ampere\) or later, and T4 is sm_75"):
        open_device("cuda:0")
    with pytest.raises(Unavailable, match="no GPU cuda:2"):
        open_device("cuda:2")
    with monkeypatch.context() as patch, pytest.raises(Unavailable, match=r"sparta_tune\[cuda\]"):
        patch.setattr(cuda, "import_bindings", import_bindings)
        patch.setitem(sys.modules, "cuda.bindings.driver", None)
        open_device("cuda")
    with (
        monkeypatch.context() as patch,
        pytest.raises(Unavailable, match=r"==12\.\*' nvidia-cuda-nvrtc-cu12$"),
    ):
        patch.setattr(nvrtc, "version", lambda: (13, 0))
        two_gpus.version = 12080
        open_device("cuda").compiler()
    two_gpus.version = 11080
    with pytest.raises(Unavailable, match="the driver runs CUDA 11"):
        open_device("cuda").compiler()
    monkeypatch.setattr(nvrtc, "capabilities", lambda: [80])
    with pytest.raises(Unavailable, match=r"cannot compile for H100 \(sm_90\)"):
        open_device("cuda").compiler()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(Unavailable, match="finds no GPU"):
        open_device("cuda")


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16], ids=str)
def test_a_change_to_a_weight_on_a_gpu_is_noticed_without_xxhash(monkeypatch, dtype):
    monkeypatch.setitem(sys.modules, "xxhash", None)
    weight = torch.ones(1000, dtype=dtype).as_subclass(type("OnGpu", (torch.Tensor,), {"is_cpu": False}))
    before = check._checksum(weight)
    assert check._checksum(weight.clone()) == before
    weight[777] = 2
    assert check._checksum(weight) != before
