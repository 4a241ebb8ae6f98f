import pytest
import torch

from sparta_tune import families
from sparta_tune.backends import cpu
from sparta_tune.tuning.bench import Bench
from sparta_tune.tuning.check import WrongResult
from sparta_tune.tuning.worker import CandidateError, Worker


@pytest.fixture
def emulated(monkeypatch):
    """CPU tensors get the emulated GPU and its families, the worker runs in this process, and kernels win."""
    from tests.cuda.emulator import EmulatedDevice  # which skips without the cuda extra

    device, bench, by_folder = EmulatedDevice(), Bench(), families._package_families

    def time(call, repeats):
        device.api.launches = []
        call()
        return [10.0 if device.api.launches else 100.0] * repeats

    def ask(worker, method, *args, limit, deadline):
        try:
            with torch.no_grad():
                return getattr(bench, method)(*args)
        except WrongResult as error:
            raise CandidateError("wrong", str(error)) from error

    monkeypatch.setattr(device, "time", time)
    monkeypatch.setattr(cpu, "open_device", lambda _: device)
    monkeypatch.setattr(families, "_package_families", lambda kind: by_folder(kind.replace("cpu", "cuda")))
    monkeypatch.setattr(Worker, "call", ask)
    return device
