"""What dense torch allows, a tuned model allows: through plain torch where no kernel can."""

import copy
import gc
import io
import os
import signal
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import sparta_tune
from sparta_tune.nn import SparseAttention, SparseMatMul, SparseSoftmax
from tests.model.winners import close, mlp, pruned, run_sparse, tuned
from tests.nn.operators import masked_attention, masked_softmax

X = torch.randn(8, 24, generator=torch.Generator().manual_seed(1))
KEEP = torch.rand(8, 24, generator=torch.Generator().manual_seed(2)) < 0.3
KEEP[3] = False


class Applied(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)


def linear_layer(compressed=False):
    layer = pruned(nn.Linear(24, 24))
    twin = copy.deepcopy(layer)
    layer = sparta_tune.compress(layer) if compressed else layer
    return Applied(layer, lambda m, x: m(m(x).tanh())), lambda x: twin(twin(x).tanh())


def convolution():
    layer = nn.Conv2d(2, 3, 3)
    layer.weight.data[..., 1:] = 0
    twin = copy.deepcopy(layer)
    return Applied(layer, lambda m, x: m(x.view(2, 8, 12))), lambda x: twin(x.view(2, 8, 12))


def heads(x):
    return x.view(1, 1, 8, 24), x.view(1, 1, 24, 8).repeat(1, 1, 1, 3), x.view(1, 1, 24, 8)


def softmax(compressed=False):
    module, at = SparseSoftmax(nn.Softmax(-1), KEEP, compressed=compressed), KEEP.view(-1).nonzero()[:, 0]
    pick = (lambda x: x.reshape(-1)[at]) if compressed else (lambda x: x)
    return Applied(module, lambda m, x: m(pick(x))), lambda x: pick(masked_softmax(x, KEEP))


CASES = {
    "linear": linear_layer,
    "compressed": lambda: linear_layer(True),
    "conv": convolution,
    "matmul": lambda: (
        Applied(SparseMatMul(b_mask=KEEP, transpose_b=True), lambda m, x: m(x, x)),
        lambda x: x @ (x * KEEP).T,
    ),
    "sddmm": lambda: (
        Applied(SparseMatMul(out_mask=KEEP), lambda m, x: m(x[:, :8], x)),
        lambda x: x[:, :8] @ x * KEEP,
    ),
    "softmax": softmax,
    "compressed softmax": lambda: softmax(True),
    "attention": lambda: (
        Applied(SparseAttention(KEEP), lambda m, x: m(*heads(x))),
        lambda x: masked_attention(*heads(x), KEEP),
    ),
}


def batched_gradients(function, x):
    y = function(x.requires_grad_())
    return torch.autograd.grad(y, x, torch.stack([y.detach(), torch.ones_like(y)]), is_grads_batched=True)


def vmapped_gradients(function, x):
    y = function(x.requires_grad_())
    return torch.vmap(lambda grad: torch.autograd.grad(y, x, grad))(torch.stack([y.detach(), y.detach() + 1]))


def second_derivative(function, x):
    (slope,) = torch.autograd.grad(function(x.requires_grad_()).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)


def forward_mode(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.flip(0)))).tangent


def negated_gradient(function, x):
    y = function(x.requires_grad_())
    return torch.autograd.grad(y, x, torch._neg_view(y.detach()))


def exported(function, x):
    if not isinstance(function, nn.Module):
        return function(x)
    with pytest.warns(UserWarning, match="left behind"):
        program = torch.export.export(function, (x,))
    assert "sparta_tune" not in {getattr(node.target, "namespace", "") for node in program.graph.nodes}
    return program.module()(x)


USES = {
    "batched gradients": batched_gradients,
    "vmapped gradients": vmapped_gradients,
    "second derivative": second_derivative,
    "forward mode": forward_mode,
    "vmap": lambda function, x: torch.vmap(function)(torch.stack([x, 2 * x])),
    "negated input": lambda function, x: function(torch._neg_view(x)),
    "negated gradient": negated_gradient,
    "zeros with no memory": lambda function, x: function(torch._efficientzerotensor(x.shape)) + 0,
    "export": exported,
}


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_operator_in_each_use(case):
    model, reference = CASES[case]()
    tuned(model, X, backward=True)
    run_sparse(model, X)
    for name, use in USES.items():
        found, expected = use(model, X.clone()), use(reference, X.clone())
        torch.testing.assert_close(
            found, expected, rtol=2e-4, atol=2e-4, msg=lambda text, n=name: f"{n}: {text}"
        )


def test_second_derivatives_of_a_weight_that_is_used_twice_are_masked():
    layer = pruned(nn.Linear(24, 24))
    weight, keep = layer.weight.detach().clone().requires_grad_(), layer.weight != 0
    tuned(layer, X, backward=True)

    def curvature(function, leaf):
        (slope,) = torch.autograd.grad(function(function(X).tanh()).sum(), leaf, create_graph=True)
        return slope, *torch.autograd.grad(slope.square().sum(), leaf)

    close(
        curvature(layer, layer.weight), curvature(lambda x: x @ (weight * keep).T + layer.bias, weight), 1e-3
    )


@torch.no_grad()
def test_a_lazily_negated_weight_and_bias():
    layer = pruned(nn.Linear(24, 40))
    expected = -layer(X)
    tuned(layer, X)
    layer.weight = nn.Parameter(torch._neg_view(layer.weight))
    close(run_sparse(layer, X), expected + 2 * layer.bias)
    layer.bias = nn.Parameter(torch._neg_view(layer.bias))
    close(layer(X), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("way", ["export", "strict export", "trace"])
@pytest.mark.parametrize("hides", [False, True])
def test_an_exported_graph_has_a_mask_only_where_it_hides_something(way, hides):
    model = mlp()
    keep = torch.rand(40, 24) < 0.5 if hides else model[0].weight != 0
    tuned(model, X, masks={"0": keep})
    model = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="left behind"):
        if way == "trace":
            graph = torch.jit.trace(model, X)
            text = str(graph.inlined_graph)
        else:
            graph = torch.export.export(model, (X,), strict=way == "strict export").module()
            text = " ".join(str(node.target) for node in graph.graph.nodes)
    assert text.count("aten::where" if way == "trace" else "aten.where") == hides
    close(run_sparse(graph, 2 * X, kernels=0), model(2 * X))


def test_ids_are_equal_in_every_process_and_apart_for_copies():
    script = """
import copy, torch, sparta_tune
layer = sparta_tune.nn.CsrLinear(torch.eye(3).flip(0).to_sparse())
print(layer.operator.id, copy.deepcopy(layer).operator.id)
"""
    here = io.StringIO()
    exec(script, {"print": lambda *ids: print(*ids, file=here)})
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == here.getvalue()
    assert len(set(here.getvalue().split())) == 2


def test_a_forked_child_answers_on_its_own_threads():
    model = mlp()
    tuned(model, X)
    expected = run_sparse(model, X).detach()
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        status = 1
        try:
            signal.alarm(60)
            with torch.no_grad():
                is_right = torch.equal(run_sparse(model, X), expected)
            status = int(not is_right or len(os.listdir("/proc/self/task")) < torch.get_num_threads())
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    close(run_sparse(model, X), expected)


@torch.no_grad()
def test_what_is_kept_for_each_size_of_call_is_bounded():
    product, weight, model = SparseMatMul(b_mask=KEEP), torch.randn(8, 24), mlp()
    tuned(model, X)
    counts = []
    for start in (1, 1025):
        for size in range(start, start + 1024):
            product(torch.zeros(size, 8), weight)
            model(torch.zeros(size, 24))
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 100
