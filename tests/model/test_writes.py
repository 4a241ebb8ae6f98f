"""Every write that goes through torch is seen by the next call, wherever the weight's memory came from."""

import copy
import ctypes
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.utils import prune

import sparta_tune
from sparta_tune.runtime import marks, validity
from sparta_tune.runtime.dispatch import Kernel
from tests.model.winners import close, mlp, pruned, run_sparse, tuned

X = torch.randn(8, 24, generator=torch.Generator().manual_seed(1))


def is_right(layer, kernels=1):
    with torch.no_grad():
        close(run_sparse(layer, X, kernels=kernels), linear(X, layer.weight, layer.bias))


def from_file(weight, folder):
    safetensors.torch.save_file({"weight": weight}, folder / "weight.safetensors")
    return safetensors.torch.load_file(folder / "weight.safetensors")["weight"]


def from_mapped_pickle(weight, folder):
    torch.save(weight, folder / "weight.pt")
    return torch.load(folder / "weight.pt", mmap=True)


HOMES = {
    "ordinary": lambda weight, folder: weight,
    "safetensors": from_file,
    "mapped": from_mapped_pickle,
    "shared": lambda weight, folder: weight.share_memory_(),
    "numpy": lambda weight, folder: torch.from_numpy(weight.numpy().copy()),
    "flat": lambda weight, folder: torch.cat([torch.ones(5), weight.view(-1)])[5:].view_as(weight),
    "inference": torch.inference_mode()(lambda weight, folder: weight.clone()),
}


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("arrives", ["before", "after"])
def test_partial_writes_through_data_and_an_older_alias(home, arrives, tmp_path):
    layer = pruned(nn.Linear(24, 40))
    alias = HOMES[home](layer.weight.detach().clone(), tmp_path)
    if arrives == "after":
        tuned(layer, X)
    with torch.inference_mode(home == "inference"):
        layer.weight = nn.Parameter(alias.data, requires_grad=False)
        if arrives == "before":
            tuned(layer, X)
        for row in range(3):
            is_right(layer)
            layer.weight.data[row] *= 3
            is_right(layer)
            alias[-1 - row].clamp_(-0.01, 0.01)
            assert torch.equal(alias, layer.weight)
        is_right(layer)


@pytest.mark.parametrize("home", HOMES)
def test_an_unchanged_weight_is_packed_once_whoever_takes_its_address(home, tmp_path, monkeypatch):
    layer = pruned(nn.Linear(24, 40))
    layer.weight = nn.Parameter(HOMES[home](layer.weight.detach(), tmp_path), requires_grad=False)
    tuned(layer, X)
    layer.weight.data_ptr()
    is_right(layer)
    monkeypatch.delattr(Kernel, "pack")
    for _ in range(3):
        layer.weight.data_ptr()
        is_right(layer)


@given(
    st.lists(st.tuples(st.sampled_from(["write", "read", "first", "second"]), st.integers(0, 9)), max_size=20)
)
def test_watchers_of_one_storage_each_see_every_change(steps):
    tensor, watchers, seen = torch.zeros(10), {"first": validity.Watcher(), "second": validity.Watcher()}, {}
    for step, at in steps:
        if step == "write":
            tensor.data[at] += 1
        elif step == "read":
            tensor.data_ptr()
        else:
            token = watchers[step].look(tensor)
            assert seen.setdefault(token, tensor.tolist()) == tensor.tolist()
            assert watchers[step].look(tensor) is token


def test_writes_are_seen_by_a_torch_without_copy_on_write(monkeypatch):
    monkeypatch.setattr(marks, "lazy_clone", lambda tensor: None)
    layer = pruned(nn.Linear(24, 40))
    tuned(layer, X)
    layer.weight.data[3] *= 2
    is_right(layer)


VIEWS = {
    "numpy": lambda weight: weight.detach().numpy(),
    "part": lambda weight: np.asarray(weight.data[2:])[:, ::2],
    "dlpack": lambda weight: np.from_dlpack(weight.detach()),
    "dlpack of the parameter": lambda weight: np.from_dlpack(weight.requires_grad_(False)),
    "dlpack to torch": lambda weight: torch.from_dlpack(weight.detach()),
}


@pytest.fixture
def checksums(monkeypatch):
    """The tensors that were read whole. Whose their aliases are is asked at the third look."""
    read, checksum = [], validity.checksum_of
    monkeypatch.setattr(validity, "checksum_of", lambda tensor: read.append(tensor.shape) or checksum(tensor))
    monkeypatch.setattr(marks, "_SEARCH_AFTER", 2)
    monkeypatch.setattr(validity, "_LONGEST_WRITE", -1)
    return read


def is_quick(layer, checksums):
    for _ in range(3):
        is_right(layer)
    checksums.clear()
    is_right(layer)
    return not checksums


@pytest.mark.parametrize("taken", ["before", "after"])
@pytest.mark.parametrize("home", ["ordinary", "safetensors", "mapped"])
@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_from_outside_torch_is_followed_for_as_long_as_it_lives(
    kind, home, taken, tmp_path, checksums
):
    layer = pruned(nn.Linear(24, 40))
    layer.weight = nn.Parameter(HOMES[home](layer.weight.detach(), tmp_path))
    view = VIEWS[kind](layer.weight) if taken == "before" else None
    tuned(layer, X)
    view = VIEWS[kind](layer.weight) if view is None else view
    for _ in range(4):
        is_right(layer)
        before = layer.weight.detach().clone()
        view[3:9] *= 2
        assert not torch.equal(layer.weight, before)
    is_right(layer)
    del view
    assert is_quick(layer, checksums)


@pytest.mark.parametrize("home", ["ordinary", "safetensors", "mapped", "flat"])
@pytest.mark.parametrize("export", [None, Tensor.numpy, np.from_dlpack])
def test_a_state_dict_is_harmless_unless_it_is_exported(home, export, tmp_path, checksums):
    layer = pruned(nn.Linear(24, 40))
    state = {"weight": HOMES[home](layer.weight.detach(), tmp_path).data}
    layer.load_state_dict(state, strict=False, assign=True)
    view = export(state["weight"]) if export else state["weight"]
    tuned(layer, X)
    assert is_quick(layer, checksums) == (export is None)
    view[3:9] *= 2
    is_right(layer)


def test_a_pretrained_model_that_was_pruned_and_read_through_numpy_is_not_compared(tmp_path, checksums):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=8, **sizes)).save_pretrained(tmp_path)
    model, ids = transformers.BertModel.from_pretrained(tmp_path), torch.arange(8)[None]
    sparta_tune.sparsify.prune(model, 0.8)
    assert np.count_nonzero(model.pooler.dense.weight.detach().numpy())
    tuned(model, ids)
    run_sparse(model, ids)
    assert not checksums


def test_a_group_follows_a_view_of_any_member():
    group, tensors = validity.Watcher(), [torch.zeros(4), torch.zeros(4)]
    view, token = tensors[1].numpy(), group.look(*tensors)
    assert group.look(*tensors) is token
    view[0] = 1
    assert group.look(*tensors) is not token


def test_a_write_through_a_bare_address_needs_refresh():
    layer = pruned(nn.Linear(24, 40))
    address = layer.weight.data_ptr()
    tuned(layer, X)
    ctypes.memset(address, 0, layer.weight.nbytes // 2)
    sparta_tune.refresh(layer)
    is_right(layer)


def test_tied_stacked_hooked_and_compressed_weights_and_convolutions():
    first, second = pruned(nn.Linear(24, 24)), nn.Linear(24, 24)
    second.weight = first.weight
    encoder = pruned(nn.TransformerEncoderLayer(24, 2, 40, batch_first=True))
    with torch.no_grad():
        hooked = prune.l1_unstructured(nn.Linear(24, 24), "weight", 0.8)
    conv = nn.Conv2d(1, 4, 3)
    conv.weight.data[:, :, 1:] = 0
    model = nn.Sequential(
        first, second, encoder, hooked, sparta_tune.compress(pruned(nn.Linear(24, 24))), conv
    )
    twin = copy.deepcopy(model.eval())
    tuned(model, X[None])
    with torch.no_grad():
        for one in (model, twin):
            for parameter in one.parameters():
                parameter.data[-2:] *= 2
        close(run_sparse(model, X[None], kernels=11), twin(X[None]), 1e-4)


def test_inductor_trains_through_the_kernels_with_a_compiled_fused_step():
    model = mlp()
    twin, keep = copy.deepcopy(model), [p != 0 for p in model.parameters()]
    tuned(model, X, backward=True)
    optimizers = [torch.optim.SGD(one.parameters(), lr=0.01, fused=True) for one in (model, twin)]
    compiled, step = torch.compile(model, fullgraph=True), torch.compile(optimizers[0].step)
    for _ in range(3):
        run_sparse(compiled, X, kernels=2).square().sum().backward()
        twin(X).square().sum().backward()
        for parameter, kept in zip(twin.parameters(), keep, strict=True):
            parameter.grad *= kept
        step()
        optimizers[1].step()
        for optimizer in optimizers:
            optimizer.zero_grad()
    with torch.no_grad():
        close(run_sparse(model, X, kernels=2), twin(X))


@pytest.mark.parametrize("family", ["unstructured", "dense"])
@pytest.mark.parametrize("way", ["tune", "set_mask", "deepcopy"])
def test_new_non_zeros_outside_a_given_mask_warn_once(family, way):
    layer = pruned(nn.Linear(24, 40))
    keep = layer.weight != 0
    tuned(layer, X, masks={"": keep}, family=family)
    if way == "set_mask":
        layer.set_mask(keep := keep | keep.flip(0))
    layer = copy.deepcopy(layer) if way == "deepcopy" else layer
    with warnings.catch_warnings(record=True, action="always") as caught, torch.no_grad():
        for _ in range(2):
            layer.weight.data[5] += 1
            close(layer(X), linear(X, layer.weight * keep, layer.bias))
    assert ["given mask" in str(warning.message) for warning in caught] == [True]


@pytest.mark.filterwarnings("error")
def test_a_sparse_modules_mask_over_non_zeros_never_warns():
    keep = torch.rand(40, 24) < 0.2
    layer = sparta_tune.nn.SparseLinear(nn.Linear(24, 40), weight_mask=keep)
    tuned(layer, X)
    layer.weight.data += 1
    close(run_sparse(layer, X), linear(X, layer.weight * keep, layer.bias))


@pytest.mark.parametrize("restored", [False, True])
def test_storage_can_be_freed_filled_again_and_grown(restored):
    layer = pruned(nn.Linear(24, 40))
    tuned(layer, X)
    if restored:
        sparta_tune.restore(layer)
    values, storage = layer.weight.detach() * 2, layer.weight.untyped_storage()
    for size in (storage.nbytes(), 2 * storage.nbytes()):
        assert storage.resize_(0).nbytes() == 0
        storage.resize_(size)
        layer.weight.data.copy_(values)
        is_right(layer, kernels=not restored)


def test_a_write_that_another_thread_has_not_finished_is_seen_when_it_has(monkeypatch):
    monkeypatch.setattr(validity, "_LONGEST_WRITE", 1e9)
    monkeypatch.setattr("threading.active_count", lambda: 2)
    layer = pruned(nn.Linear(24, 40))
    tuned(layer, X)
    under_way = np.ctypeslib.as_array(  # as a kernel holds its address
        ctypes.cast(layer.weight.data_ptr(), ctypes.POINTER(ctypes.c_float)), layer.weight.shape
    )
    for half in (under_way[:20], under_way[20:]):
        half *= 2
        is_right(layer)


@torch.no_grad()
def test_a_freed_bias_or_input_is_refused_as_dense_refuses_it():
    layer, x = pruned(nn.Linear(24, 40)), X.clone()
    tuned(layer, x)
    run_sparse(layer, x)
    for freed in (layer.bias, x):
        freed.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError):
            layer(x)
        layer.bias = None


def test_restore_mends_a_weight_that_was_grown_beneath_its_mark():
    layer = pruned(nn.Linear(24, 40)).requires_grad_(False)
    tuned(layer, X)
    layer.weight.resize_(80, 24)
    sparta_tune.restore(layer)
    assert layer.weight.fill_(1).sum() == 80 * 24
