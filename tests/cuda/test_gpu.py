"""`pytest -m gpu`: the conformance cases and whole modules, on a real GPU."""

import contextlib
import time

import pytest
import torch
from torch.nn.functional import linear

import sparta_tune
from sparta_tune.backends import Source, Unavailable, open_device
from sparta_tune.backends.cuda.nvrtc import CompileError
from sparta_tune.families import families
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem, all_ops, mismatch
from sparta_tune.runtime.validity import Watcher
from sparta_tune.tuning import playoff
from tests.conformance.harness import check, kernel_for, problems
from tests.cuda import scenarios
from tests.cuda.cases import (
    COMPOSED,
    DTYPES,
    FAMILIES,
    LOCAL_ARRAY,
    composed_cases,
    covering,
    default_config,
    large_problem,
    misaligned,
)

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    try:
        return open_device("cuda")
    except Unavailable as error:
        pytest.skip(f"needs an NVIDIA GPU: {error}")


@pytest.mark.parametrize("name", FAMILIES)
def test_conformance(device, name):
    family = FAMILIES[name]
    for turn, (problem, config) in enumerate(covering(family, device)):
        try:
            check(family, problem, config, device, rows=(1, 70), edit=misaligned if turn % 2 else tuple)
        except CompileError as error:
            assert "over the register limit" in str(error)
            check(family, problem, default_config(family, problem, device), device)


@pytest.mark.parametrize("name", FAMILIES)
def test_first_config(device, name):
    """Short enough for compute-sanitizer."""
    family = FAMILIES[name]
    problem = large_problem(family)
    check(family, problem, default_config(family, problem, device), device, rows=(3,))


def test_the_second_compilation_still_reports_spills(device):
    for _ in range(2):
        with pytest.raises(CompileError, match="over the register limit"):
            device.compile(Source(LOCAL_ARRAY))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", all_ops())
def test_plain_torch_families(device, op, dtype):
    for family in families(op, "cuda").values():
        for problem in problems(op, dtype) if ".aten." in family.__module__ else []:
            for config in family.configs(problem, device):
                check(family, problem, config, device, edit=misaligned)


def test_semi_structured(device):
    family = families("spmm", "cuda")["semi_structured"]
    problem = Problem("spmm", Mask((torch.rand(128, 64, 4).argsort(-1) < 2).flatten(1)), torch.float16, 64)
    if not family.configs(problem, device):
        pytest.skip("this torch has no cuSPARSELt")
    check(family, problem, {}, device, rows=(1, 17), edit=misaligned)


@pytest.mark.parametrize("name", ["spmm-block", "spmm-staged", "spmm-gemv", "spmm-gather"])
def test_offsets_past_32_bits(device, name):
    if torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GB of free GPU memory")
    run, (x, bias), expected = planned(name, device)
    copies = 2**31 // expected.numel() + 1
    assert torch.equal(run(x.repeat(copies, 1), bias)[-len(x) :], expected)


def planned(name, device):
    """A call, its operands and its checked result."""
    family = FAMILIES[name]
    problem = large_problem(family)
    config = default_config(family, problem, device)
    plan = family.plan(problem, config, device, kernel_for(device, family.source(problem, config, device)))
    operands = all_ops()["spmm"].sample(problem, torch.Generator(device.torch_device))
    packed = plan.pack(operands[0])
    found = plan.run(torch.empty, packed, *operands[1:])
    assert mismatch(problem, found, all_ops()["spmm"].reference(problem, operands)) is None
    return lambda x, bias: plan.run(torch.empty, packed, x, bias), operands[1:], found


@pytest.mark.parametrize("name", ["spmm-block", "spmm-staged"])
def test_side_stream_and_graph(device, name):
    run, (x, bias), expected = planned(name, device)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert torch.equal(run(x, bias), expected)

    graph, static = torch.cuda.CUDAGraph(), torch.zeros_like(x)
    with torch.cuda.graph(graph):
        y = run(static, bias)
    del run
    torch.cuda.empty_cache()
    static.copy_(x)
    graph.replay()
    assert torch.equal(y, expected)


def test_second_device(device):
    with contextlib.suppress(Unavailable):
        planned("spmm-block", open_device("cuda:1"))
        assert torch.cuda.current_device() == 0
        return
    pytest.skip("needs two GPUs")


def test_timing_uses_the_gpu(device):
    x = torch.zeros(1 << 26, device=device.torch_device)
    assert all(ms > 0 for ms in device.time(x.neg_, 3))
    short = x[:8]

    def slow_to_queue():
        until = time.perf_counter() + 5e-5
        while time.perf_counter() < until:
            pass
        short.neg_()

    assert min(device.time(slow_to_queue, 20)) < 0.05


@pytest.mark.parametrize("name", COMPOSED)
def test_composed_families(device, name):
    for family, problem in composed_cases(name):
        if family.configs(problem, device):
            check(family, problem, default_config(family, problem, device), device, rows=(1, 70))


@pytest.mark.parametrize("scenario", scenarios.MODELS)
def test_tuned_models(device, scenario):
    scenario(device.torch_device, max_trials=3)


@pytest.mark.parametrize("scenario", scenarios.ALL)
def test_tuned_modules(device, scenario):
    scenario(device.torch_device, 1024, max_trials=3)


@pytest.fixture
def tuned(device, monkeypatch):
    """`tuned(given)` is a layer whose kernels are bound however slow they are, and its input."""
    monkeypatch.setattr(playoff.Look, "pays", lambda *_: True)

    def make(given=False):
        layer, keep = scenarios.pruned_linear(device.torch_device, 512)
        x = torch.randn(64, 512, device=device.torch_device, dtype=scenarios.DTYPE, requires_grad=True)
        masks = {"": keep} if given else None
        report = sparta_tune.tune(layer, x, masks=masks, backward=True, algo="grid", max_trials=2)
        assert report.layers[0].kernel != "dense"
        return layer, x

    return make


def check_forward(layer, x, call=None):
    with torch.no_grad():
        found = (call or layer)(x)
        scenarios.assert_close(found, linear(x.double(), layer.weight.double(), layer.bias.double()))


def trainer(layer, x):
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)

    def step():
        optimizer.zero_grad()
        x.grad = None
        layer(x).float().square().sum(1).mean().backward()
        optimizer.step()

    return step


@pytest.mark.parametrize("given", [False, True])
@torch.no_grad()
def test_a_graph_of_inference_follows_new_weights_and_biases(tuned, given):
    layer, x = tuned(given)
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    layer.weight.mul_(-1.5)
    layer.bias.add_(1)
    graph.replay()
    check_forward(layer, x, lambda x: y)


@pytest.mark.parametrize("given", [False, True])
def test_torchs_recipe_captures_the_fourth_step_and_validation_follows(tuned, given):
    layer, x = tuned(given)
    step, side, graph = trainer(layer, x), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    for _ in range(2):
        with torch.no_grad():
            layer.weight.mul_(-1.5)
            own = layer.weight.double()
            expected = 2 / len(x) * linear(x.double(), own, layer.bias.double()) @ own
        graph.replay()
        scenarios.assert_close(x.grad, expected)
        check_forward(layer, x)
        for _ in range(30):
            graph.replay()
        check_forward(layer, x)


def test_reduce_overhead_follows_new_weights(tuned):
    layer, x = tuned()
    compiled = torch.compile(layer, mode="reduce-overhead")
    for _ in range(4):
        check_forward(layer, x.detach(), compiled)
        with torch.no_grad():
            layer.weight.mul_(-1.5)


def test_a_write_through_data_is_seen_and_leaves_the_weight_where_it_is(device):
    watcher, weight = Watcher(), torch.nn.Parameter(torch.ones(64, device=device.torch_device))
    address = weight.data_ptr()
    token = watcher.look(weight)
    assert watcher.look(weight) is token
    weight.data.mul_(2)
    assert watcher.look(weight) is not token
    assert weight.data_ptr() == address


def test_a_watched_weight_is_not_reused_under_a_stream_that_reads_it(device):
    weight, side = torch.nn.Parameter(torch.ones(1 << 20, device=device.torch_device)), torch.cuda.Stream()
    Watcher().look(weight)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        total = weight.detach().sum()
    weight.record_stream(side)
    del weight
    torch.zeros(1 << 20, device=device.torch_device)
    torch.cuda.synchronize()
    assert total.item() == 1 << 20
