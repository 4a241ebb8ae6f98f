"""Gradients, optimizers, gradual pruning, and DistributedDataParallel."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

import sparta_tune
from sparta_tune.model.layers.discovery import sites
from tests.model.winners import close, launches, mlp, pruned, run_sparse, tuned, with_twin

X = torch.randn(8, 24, generator=torch.Generator().manual_seed(1))


def mask_gradients(model):
    for weight in model.parameters():
        weight.register_hook(lambda grad, keep=weight != 0: grad * keep)
    return model


def test_backward_runs_sparse_kernels_and_equals_masked_dense():
    model, twin = with_twin(mlp())
    x = X.clone().requires_grad_()
    tuned(model, x, backward=True)
    with launches() as counts:
        found = torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()])
    assert counts["forward", "spmm"] == counts["backward", "spmm"] == 2
    assert counts["backward", "weight_grad"] == 2 * sites(model)[0].operator.weight_grad.active
    close(found, torch.autograd.grad(mask_gradients(twin)(x).square().sum(), [x, *twin.parameters()]))


@pytest.mark.parametrize("family", ["unstructured", "dense"])
@pytest.mark.parametrize("mode", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize(("kind", "options"), [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.AdamW, {})])
def test_each_step_is_seen_and_pruned_weights_stay_zero(kind, options, mode, family):
    model, twin = with_twin(mlp())
    dropped = model[0].weight == 0
    tuned(model, X, backward=True, family=family)
    pair = [model, mask_gradients(twin)]
    optimizers = [kind(one.parameters(), lr=0.01, weight_decay=0.01, **options, **mode) for one in pair]
    for _ in range(5):
        for one, optimizer in zip(pair, optimizers, strict=True):
            optimizer.zero_grad()
            one.train()(X).square().sum().backward()
            optimizer.step()
        with torch.no_grad():
            close(run_sparse(model.eval(), X, kernels=2 * (family != "dense")), twin(X), 1e-4)
    assert not model[0].weight[dropped].any()


def test_a_hand_written_step_through_data_is_seen():
    model, twin = with_twin(mlp())
    tuned(model, X)
    mask_gradients(twin)
    for _ in range(3):
        for one in (model, twin):
            for p, grad in zip(
                one.parameters(), torch.autograd.grad(one(X).square().sum(), one.parameters()), strict=True
            ):
                p.data -= 0.01 * grad
        close(run_sparse(model, X, kernels=2), twin(X))


@pytest.mark.parametrize("is_given", [False, True])
def test_a_layer_that_stays_dense_masks_gradients_over_many_passes_and_parameters(is_given):
    layer = pruned(nn.Linear(24, 24), 0.5)
    keep = layer.weight != 0
    tuned(layer, X, family="dense", masks={"": keep} if is_given else None)
    for dtype in (torch.float32, torch.float32, torch.float64):
        layer.weight = nn.Parameter(layer.to(dtype).weight.data)
        x, weight, bias = X.to(dtype), layer.weight, layer.bias
        for _ in range(3):
            layer(layer(x)).square().sum().backward()
        expected = linear(linear(x, weight * keep, bias), weight * keep, bias).square().sum()
        close(weight.grad, 3 * torch.autograd.grad(expected, weight)[0], 1e-4)
    assert not layer.requires_grad_(False)(x).requires_grad


def test_a_fused_step_on_gradients_from_elsewhere_is_seen():
    layer = pruned(nn.Linear(24, 40))
    tuned(layer, X)
    layer.weight.grad = layer.weight.detach().clone()
    torch.optim.SGD([layer.weight], lr=0.5, fused=True).step()
    close(run_sparse(layer, X), linear(X, layer.weight, layer.bias))


def test_old_momentum_that_revives_weights_runs_dense_with_a_warning():
    layer = nn.Linear(24, 40)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9)
    layer(X).sum().backward()
    optimizer.step()
    tuned(pruned(layer), X)
    optimizer.step()
    with pytest.warns(UserWarning, match="non-zero weights"):
        close(layer(X), linear(X, layer.weight, layer.bias))


def test_set_mask_is_right_at_once_and_hands_its_winner_to_the_next_search():
    layer = pruned(nn.Linear(24, 40), 0.5)
    first = layer.weight != 0
    config = tuned(layer, X).layers[0].config
    pending = layer(X)
    keep = first & (torch.rand(40, 24) < 0.5)
    layer.set_mask(keep)
    close(layer(X), linear(X, layer.weight * keep, layer.bias))
    pending.sum().backward()
    assert torch.equal(layer.weight.grad != 0, first)
    assert [winner.config for winner in sites(layer)[0].operator.slot.earlier] == [config]
    tuned(layer, X)
    close(run_sparse(layer, X), linear(X, layer.weight * keep, layer.bias))
    with pytest.raises(ValueError, match=r"\(24, 40\).*\(40, 24\)"):
        layer.set_mask(keep.T)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_frozen_weights_and_a_gradient_with_no_memory(reentrant):
    model, twin = with_twin(mlp().requires_grad_(False))
    x = X.clone().requires_grad_()
    tuned(model, x, backward=True)
    checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    close(x.grad, *torch.autograd.grad(twin(x).sum(), x))
    assert not torch.autograd.grad(model(x).sgn().sum(), x)[0].any()


def test_torch_func_runs_through_plain_torch():
    model, twin = with_twin(mlp())
    tuned(model, X)
    close(torch.vmap(model)(X), twin(X))
    close(torch.func.jvp(model, (X,), (X,)), torch.func.jvp(twin, (X,), (X,)))
    parameters = dict(model.named_parameters())
    grads = torch.func.grad(lambda p: torch.func.functional_call(model, p, X).sum())(parameters)
    mask_gradients(twin)(X).sum().backward()
    close(grads, {name: p.grad for name, p in twin.named_parameters()})


RANK = """
import gc, pathlib, sys, torch, sparta_tune
import torch.distributed.nn  # imported any later, its default arguments would hold the group for good
from torch import distributed
from tests.model.winners import close, pruned, run_sparse

folder, rank = sys.argv[1], int(sys.argv[2])
torch.set_num_threads(1)
distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
model, x, expected = torch.load(f"{folder}/job.pt", weights_only=False)
with torch.no_grad():
    model[0].weight *= 1 + rank  # until rank 0's weights arrive
    model(x)
parallel = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
optimizer = torch.optim.SGD(parallel.parameters(), lr=0.1, fused=True)
for _ in range(3):
    optimizer.zero_grad()
    run_sparse(parallel, x.chunk(2)[rank], kernels=2).square().mean().backward()
    optimizer.step()
close(run_sparse(model, x, kernels=2), expected)

other = sparta_tune.nn.CsrLinear(torch.eye(24).roll(rank, 0).to_sparse())
try:
    torch.nn.parallel.DistributedDataParallel(other)(x)
except RuntimeError as error:
    print(error)
print("compilers:", sorted({"tvm", "xgboost"} & set(sys.modules)))

# A gloo thread takes the GIL to free the tensors of its last broadcast. If Python is shutting down by then,
# it ends the thread inside a C++ destructor, which aborts. Only freeing the group joins those threads.
del parallel
gc.collect()
distributed.destroy_process_group()
assert not any("gloo_runloop" in name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm"))
"""


def test_two_processes_train_a_saved_model_like_one(tmp_path):
    model, twin = with_twin(mlp())
    tuned(model, X, backward=True)
    model[2] = sparta_tune.compress(model[2])
    optimizer = torch.optim.SGD(mask_gradients(twin).parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        twin(X).square().mean().backward()
        optimizer.step()
    torch.save((copy.deepcopy(model), X, twin(X).detach()), tmp_path / "job.pt")
    options = {"env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, "stdout": subprocess.PIPE, "text": True}
    options["cwd"] = os.path.join(os.path.dirname(__file__), "..", "..")
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, tmp_path, str(r)], **options) for r in range(2)]
    try:
        printed = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert ["another pattern" in text for text in printed] == [False, True]
    assert all("compilers: []" in text for text in printed)


class LowRank(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.up = nn.Parameter(torch.zeros(len(weight), 1))

    def forward(self, weight):
        return weight + self.up.view(-1, *[1] * (weight.dim() - 1))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("kind", "sizes", "shape"), [(nn.Linear, (6, 9), (8, 6)), (nn.Conv2d, (6, 9, 3), (1, 6, 5, 5))]
)
def test_a_parametrization_added_after_tuning_gets_the_dense_gradient(kind, sizes, shape, compiled):
    layer, x = kind(*sizes), torch.randn(shape)
    sparta_tune.sparsify.prune(layer, 0.7, types=kind)
    layer, twin = with_twin(layer)
    tuned(layer, x, backward=True)
    for one in (layer, twin):
        nn.utils.parametrize.register_parametrization(one, "weight", LowRank(one.weight))
    model = nn.Sequential(layer)
    (torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model)(x).sum().backward()
    twin(x).sum().backward()
    close(*(one.parametrizations.weight[0].up.grad for one in (layer, twin)), 1e-4)


@pytest.mark.parametrize("family", ["unstructured", "dense"])
def test_a_weight_that_the_caller_computes_gets_the_dense_gradient_unless_it_is_a_copy(family):
    layer, twin = with_twin(pruned(nn.Linear(24, 40)))
    tuned(layer, X, backward=True, family=family)

    def gradient(one, weight, leaf):
        return torch.autograd.grad(
            torch.func.functional_call(one, {"weight": weight}, X).square().sum(), leaf
        )[0]

    up = torch.zeros(40, 1, requires_grad=True)
    close(*(gradient(one, one.weight + up, up) for one in (layer, twin)), 1e-4)
    assert torch.equal(
        gradient(layer, layer.weight.clone().view(40, 24), layer.weight) != 0, layer.weight != 0
    )


def test_a_layer_left_dense_trains_on_the_memory_that_its_weight_has_now():
    layer = pruned(nn.Linear(24, 40))
    tuned(layer, X, family="dense")
    for _ in range(3):
        old, layer.weight.data = layer.weight.data, layer.weight.data.clone()
        old.mul_(3)
        close(layer(X), linear(X, layer.weight, layer.bias))
