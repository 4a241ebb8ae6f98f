"""A fused model's plan: one call out of Python, printed, saved, and run by something else."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from torch import nn

import sparta_tune
from sparta_tune import FusedPlan
from sparta_tune.backends import Unavailable, open_device
from sparta_tune.backends.cpu import Launch
from tests.graph.bound import fuse
from tests.model.winners import close, pruned, seed

pytestmark = pytest.mark.usefixtures("kernels_win")
X = torch.randn(3, 18, 24, generator=torch.Generator().manual_seed(1))
ELSEWHERE = """
import sys, torch, sparta_tune
x, expected = torch.load(sys.argv[2])
assert all(map(torch.equal, sparta_tune.FusedPlan.load(sys.argv[1])(x), expected))
assert "tvm" not in sys.modules
"""


@pytest.fixture(autouse=True)
def no_towers(monkeypatch):
    """So that the model's own views lie between the regions."""
    monkeypatch.setattr("sparta_tune.graph.trace.build_towers", lambda *_: [])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(24), nn.Linear(24, 72), nn.Linear(24, 24)

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = self.qkv(self.norm(x)).view(batch, length, 3, 2, 12).permute(2, 0, 3, 1, 4).unbind(0)
        heads = nn.functional.scaled_dot_product_attention(q, k, v)
        return x + self.out(heads.transpose(1, 2).reshape(x.shape))


class Stack(nn.Module):
    def __init__(self, between=lambda x: x):
        super().__init__()
        self.blocks, self.between = nn.ModuleList([Block(), Block(), Block()]), between

    def forward(self, x):
        first = self.blocks[0](x)
        return self.blocks[2](self.blocks[1](self.between(first))), first[:, 0]


def fused(model):
    twin = copy.deepcopy(pruned(model).eval())
    seed(model, X)
    sparta_tune.tune(model, X, fuse=True, max_trials=1)
    return model, twin


@pytest.fixture
def plan():
    model, twin = fused(Stack())
    with torch.no_grad():
        model(X)
        return *sparta_tune.last_call(model).plans, model, twin


@torch.no_grad()
def test_a_run_of_regions_launches_nothing_from_python_at_any_shape(plan, monkeypatch):
    _, model, twin = plan
    monkeypatch.delattr(Launch, "run")
    for x in (X, X[:1], X[1:, :7].contiguous(), X.repeat(4, 2, 1), X):
        close(model(x), twin(x))
        (own,) = sparta_tune.last_call(model).plans
        assert len(own.steps) == 7 and own.inputs[0].shape == x.shape
    assert len({step.arguments["out"] for step in own.steps[1::2]}) < 3  # values take turns in the workspace
    assert all(words in str(own) for words in ("blocks.0.qkv", "input_0: float32 [3, 18, 24]", "rows=54"))


@torch.no_grad()
def test_a_plan_ends_with_its_weights_and_its_threads(plan):
    first, model, twin = plan
    for one in (model, twin):
        one.blocks[1].out.bias.data.add_(1)
    close(model(X), twin(X))
    assert sparta_tune.last_call(model).plans[0] is not first
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(threads + 1)
        close(model(X), twin(X))
    finally:
        torch.set_num_threads(threads)
    assert sparta_tune.last_call(model).plans[0].steps[0].arguments["threads"] == threads + 1


@pytest.mark.parametrize(("between", "plans"), [(torch.sin, 2), (lambda x: x.mT.contiguous().mT, 1)])
@torch.no_grad()
def test_what_torch_must_compute_is_left_to_it(between, plans):
    model, twin = fused(Stack(between))
    close(model(X), twin(X))
    ran = sparta_tune.last_call(model)
    assert len(ran.plans) == plans and "unfused" not in ran.regions.values()


def changed_in_place(x):
    x.view(x.shape).unsqueeze_(0)
    return x


@pytest.mark.parametrize("between", [lambda x: x.view(torch.int32).sign() * x, changed_in_place])
@torch.no_grad()
def test_views_of_a_result_are_tensors_of_their_own_and_of_their_own_dtype(between):
    model, twin = fused(Stack(between))
    close(model(X), twin(X))
    assert "unfused" not in sparta_tune.last_call(model).regions.values()


@torch.no_grad()
def test_a_plan_of_convolutions_is_saved(tmp_path):
    model, x = (
        nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 1)).eval(),
        torch.randn(2, 8, 9, 9),
    )
    sparta_tune.sparsify.prune(model, 0.7, types=nn.Conv2d)
    expected = model(x)
    fuse(model, "conv_chain", x)
    model(x)
    sparta_tune.last_call(model).plans[0].save(tmp_path / "plan")
    close(*FusedPlan.load(tmp_path / "plan")(x), expected)


@torch.no_grad()
def test_a_saved_plan_runs_in_another_process_and_step_by_step_from_its_json(plan, tmp_path):
    plan, _, twin = plan
    plan.save(path := tmp_path / "plan.safetensors")
    close(expected := plan(X), twin(X))
    torch.save((X, expected), tmp_path / "facts.pt")
    subprocess.run([sys.executable, "-c", ELSEWHERE, path, tmp_path / "facts.pt"], check=True)

    with safe_open(path, "pt") as file:
        own = json.loads(file.metadata()["plan"])
        buffers = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    buffers |= {"input_0": X, "workspace": torch.empty(own["workspace"], dtype=torch.uint8)}
    buffers |= {name: torch.empty(shape) for name, _, shape, *_ in own["outputs"]}
    for _, key, arguments in own["steps"]:
        numbers = [buffers[a[0]].data_ptr() + a[1] if isinstance(a, list) else a for a in arguments.values()]
        open_device("cpu").load(buffers[key].numpy().tobytes())(*numbers)
    close([buffers[name].as_strided(*place) for name, _, *place in own["results"]], expected, 0)


def test_a_plan_refuses_other_inputs_damage_and_other_processors(plan, tmp_path, monkeypatch):
    plan[0].save(path := tmp_path / "plan.safetensors")
    loaded, content = FusedPlan.load(path), path.read_bytes()
    for bad in ([], [X[:2]], [X.double()], [X.mT.contiguous().mT], [X.to("meta")]):
        with pytest.raises(ValueError, match=r"the plan|input_0"):
            loaded(*bad)
    later = content.replace(rb"\"format\": 1", rb"\"format\": 2")
    for damaged, message in [(content[:-9], "damaged"), (content[:-1] + b"?", "digest"), (later, "format 2")]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=message):
            FusedPlan.load(path)
    monkeypatch.setattr("sparta_tune.backends.cpu.Cpu.targets", ["another"])
    with pytest.raises(Unavailable, match="this is another"):
        loaded(X)
