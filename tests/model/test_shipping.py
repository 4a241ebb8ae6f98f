"""Compiling, copying, saving, tracing and serving a tuned model."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.functional import linear
from torch.nn.utils import prune

import sparta_tune
from sparta_tune.backends import Unavailable
from sparta_tune.model.layers.discovery import sites
from sparta_tune.runtime import saved
from sparta_tune.store import Winner
from tests.model.winners import close, launches, mlp, pruned, run_sparse, tuned, with_twin

X = torch.randn(8, 24, generator=torch.Generator().manual_seed(1))


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_torch_save]


def mixed():
    """Every kind of adapter and linear module."""
    encoder = nn.TransformerEncoderLayer(24, 2, 40, dropout=0, batch_first=True)
    sparse = sparta_tune.nn.SparseLinear(nn.Linear(24, 24), weight_mask=torch.rand(24, 24) < 0.2)
    csr = sparta_tune.compress(pruned(nn.Linear(24, 24)))
    hooked = nn.Linear(24, 24)
    with torch.no_grad():
        prune.l1_unstructured(hooked, "weight", 0.8)
    return nn.Sequential(pruned(encoder), sparse, csr, hooked).eval()


@pytest.mark.parametrize("make_copy", COPIES, ids=["deepcopy", "pickle", "torch.save"])
@torch.no_grad()
def test_a_copy_runs_the_kernels_on_its_own_weights(make_copy):
    model, twin = with_twin(mixed())
    tuned(model, X[None], backward=True)
    other = make_copy(model)
    close(run_sparse(other, X[None], kernels=9), twin(X[None]))
    for parameter in other.parameters():
        parameter *= 2
    doubled = run_sparse(other, X[None], kernels=9)
    sparta_tune.restore(other)
    close(run_sparse(other, X[None], kernels=0), doubled)
    close(run_sparse(model, X[None], kernels=9), twin(X[None]))


def test_a_pickle_holds_each_binary_once_and_no_packed_weight():
    model = pruned(nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))), 0.9)
    before = len(pickle.dumps(model))
    tuned(model, torch.randn(8, 256))
    content = pickle.dumps(model)
    assert content.count(b"\x7fELF") == 1 and len(content) < 1.15 * before


def test_kernels_from_another_release_are_compiled_again_or_run_dense_until_loaded(monkeypatch):
    def no_compiler(self):
        raise Unavailable("there is no compiler")

    model, twin = with_twin(mlp())
    tuned(model, X)
    with monkeypatch.context() as patch:
        patch.setattr(Winner, "is_current", lambda *args: False)
        close(run_sparse(through_torch_save(model), X, kernels=2), twin(X))
        patch.setattr("sparta_tune.backends.cpu.Cpu.compiler", no_compiler)
        with pytest.warns(UserWarning, match="another release, and there is no compiler"):
            other = through_torch_save(model)
    close(run_sparse(other, X, kernels=0), twin(X))
    sparta_tune.load(other, X, strict=True)
    close(run_sparse(other, X, kernels=2), twin(X))


def test_a_later_format_is_refused_by_name(monkeypatch):
    model = mlp()
    tuned(model, X)
    with monkeypatch.context() as patch:
        patch.setattr(saved, "FORMAT", saved.FORMAT + 1)
        content = pickle.dumps(model)
    with pytest.raises(ValueError, match="later sparta_tune"):
        pickle.loads(content)


def test_calls_from_several_threads():
    model, twin = with_twin(mlp())
    tuned(model, X)
    inputs = [torch.randn(rows, 24) for rows in range(4, 68)]
    sparta_tune.refresh(model)
    with ThreadPoolExecutor(4) as pool, launches() as counts:
        outputs = list(pool.map(torch.inference_mode()(model), inputs))
    assert counts.total()
    close(outputs, [twin(x) for x in inputs])


def test_a_data_parallel_replica_uses_its_own_weights():
    layer = pruned(nn.Linear(24, 40))
    tuned(layer, X)
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = 2 * layer.weight, 2 * layer.bias
    close(run_sparse(replica, X), 2 * run_sparse(layer, X))


@torch.no_grad()
def test_a_compiled_model_follows_tune_set_mask_autocast_and_restore():
    model, keep = nn.Sequential(nn.Linear(24, 24)), torch.rand(24, 24) < 0.2
    layer, compiled = model[0], torch.compile(model, fullgraph=True, backend="eager")
    dense = compiled(X)
    with torch.autocast("cpu"):
        tuned(model, X, masks={"0": keep})
        close(run_sparse(compiled, X), linear(X, layer.weight * keep, layer.bias), 2e-2)
    layer.set_mask(~keep)
    close(compiled(X), linear(X, layer.weight * ~keep, layer.bias))
    sparta_tune.restore(model)
    close(compiled(X), dense)


def test_compile_fullgraph_runs_the_kernels_and_follows_steps():
    model, twin = with_twin(mixed()[:3])
    tuned(model, X[None], backward=True)
    tuned(twin, X[None], family="dense")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    optimizers = [torch.optim.SGD(one.parameters(), lr=0.1, fused=True) for one in (model, twin)]
    for _ in range(2):
        with launches() as counts:
            for one, optimizer in zip((compiled, twin), optimizers, strict=True):
                optimizer.zero_grad()
                one(X[None]).square().mean().backward()
                optimizer.step()
        assert counts["forward", "spmm"] == 8 and counts["backward", "spmm"]
    with torch.no_grad():
        close(run_sparse(compiled, X[None], kernels=8), twin(X[None]))


def test_compile_with_dynamic_rows_and_a_pruning_hook():
    model = nn.Sequential(mlp(), prune.l1_unstructured(nn.Linear(17, 9), "weight", 0.8))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    tuned(compiled, X)
    with torch.no_grad():
        for x in (X, torch.randn(30, 24)):
            close(run_sparse(compiled, x, kernels=3), model(x))


@pytest.mark.parametrize("compressed", [False, True])
def test_opcheck(compressed):
    layer = pruned(nn.Linear(24, 40))
    tuned(layer, X, backward=True)
    layer = sparta_tune.compress(layer) if compressed else layer
    arguments = sites(layer)[0].operator.id, X.clone().requires_grad_(), layer.weight, layer.bias, False
    assert set(torch.library.opcheck(torch.ops.sparta_tune.linear, arguments).values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_export_and_trace_give_plain_torch_with_the_mask():
    model = nn.Sequential(nn.Linear(24, 24), sparta_tune.compress(pruned(nn.Linear(24, 24))))
    tuned(model, X, masks={"0": torch.rand(24, 24) < 0.2})
    other = torch.randn(8, 24)
    for graph in (torch.export.export(model, (X,)).module(), torch.jit.trace(model, X)):
        close(run_sparse(graph, other, kernels=0), model(other))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("family", ["unstructured", "dense"])
def test_trace_takes_masks_that_were_read_from_zeros(family):
    model = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.Linear(24, 24))
    sparta_tune.sparsify.prune(model, 0.8, types=(nn.Conv2d, nn.Linear))
    x = torch.randn(1, 2, 5, 24)
    tuned(model, x, family=family)
    close(torch.jit.trace(model, x)(2 * x), model(2 * x))
