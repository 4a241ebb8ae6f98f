"""Which layers are tuned, and that everything around them keeps working."""

import pytest
import torch
from torch import nn
from torch.ao.pruning import WeightNormSparsifier
from torch.nn.functional import linear
from torch.nn.utils import parametrize, prune

import sparta_tune
from sparta_tune.runtime.dispatch import Kernel
from tests.model.winners import close, mlp, pruned, run_sparse, seed, tuned, with_twin

X = torch.randn(8, 24, generator=torch.Generator().manual_seed(1))


def with_hook():
    model = nn.Sequential(nn.Linear(24, 40))
    prune.l1_unstructured(model[0], "weight", 0.8)
    return model, model[0].weight_orig, model[0].weight_mask


def with_parametrization():
    model = nn.Sequential(nn.Linear(24, 40))
    sparsifier = WeightNormSparsifier(0.8, (1, 1), 1)
    sparsifier.prepare(model, [{"tensor_fqn": "0.weight"}])
    sparsifier.step()
    steps = model[0].parametrizations.weight
    return model, steps.original, steps[0].mask


TOOLS = pytest.mark.parametrize("make", [with_hook, with_parametrization])


def test_negative_zeros_count_as_pruned():
    layer = nn.Linear(24, 40)
    layer.weight.data = -layer.weight.data.abs() * (torch.rand(40, 24) < 0.2)
    assert layer.weight.signbit().all() and tuned(layer, X).layers[0].sparsity > 0.7


@TOOLS
def test_a_pruning_tools_weight_is_followed_through_training(make):
    model, original, keep = make()
    with torch.no_grad():
        original.mul_(2)  # under a hook, `.weight` is now stale
    keys = list(model.state_dict())
    assert tuned(model, X, backward=True).layers[0].sparsity == pytest.approx(0.8, abs=0.01)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    for _ in range(3):
        expected = linear(X, original * keep, model[0].bias)
        with torch.no_grad():
            close(run_sparse(model, X), expected)
        optimizer.zero_grad()
        run_sparse(model, X).square().sum().backward()
        close(original.grad, *torch.autograd.grad(expected.square().sum(), original))
        optimizer.step()
    assert list(model.state_dict()) == keys
    sparta_tune.restore(model)
    original.data.add_(1)
    close(model(X), linear(X, original * keep, model[0].bias))


@TOOLS
def test_a_pruning_tools_weight_is_packed_once(make, monkeypatch):
    model, *_ = make()
    seed(model, X)
    packs, pack = [], Kernel.pack
    monkeypatch.setattr(Kernel, "pack", lambda *args: packs.append(1) or pack(*args))
    assert sparta_tune.tune(model, X).speedup
    for grad in (True, False, True):
        with torch.set_grad_enabled(grad):
            run_sparse(model, X)
    assert len(packs) == 1


def test_pruning_further_and_removing_the_hook():
    model, original, _ = with_hook()
    tuned(model, X)
    prune.l1_unstructured(model[0], "weight", 0.5)
    expected = linear(X, original * model[0].weight_mask, model[0].bias)
    close(run_sparse(model, X), expected)
    assert tuned(model, X).layers[0].sparsity == pytest.approx(0.9, abs=0.01)
    prune.remove(model[0], "weight")
    close(run_sparse(model, X), expected)


def test_a_learned_mask_keeps_the_gradient_of_its_pruned_entries():
    class StraightThrough(nn.Module):
        def __init__(self):
            super().__init__()
            self.scores = nn.Parameter(torch.rand(40, 24))

        def forward(self, weight):
            return weight * ((self.scores > 0.8) + (self.scores - self.scores.detach()))

    layer, twin = with_twin(
        parametrize.register_parametrization(nn.Linear(24, 40), "weight", StraightThrough())
    )
    tuned(layer, X)
    run_sparse(layer, X).square().sum().backward()
    twin(X).square().sum().backward()
    close([p.grad for p in layer.parameters()], [p.grad for p in twin.parameters()])


class Reader(nn.Module):
    """Calls one layer, multiplies by another's weight itself, and never uses a third."""

    def __init__(self):
        super().__init__()
        self.called, self.read, self.unused = (nn.Linear(24, 24) for _ in range(3))

    def forward(self, x):
        return linear(self.called(x.to(self.called.weight.dtype)), self.read.weight)


def test_layers_that_are_never_called_are_listed_with_the_reason():
    model, twin = with_twin(pruned(Reader()))
    layers = {layer.name: layer for layer in tuned(model, X).layers}
    for name in ("read", "unused"):
        assert layers[name].kernel == "dense" and "never called" in layers[name].reason
    close(run_sparse(model, X, kernels=1), twin(X))
    unused = [layer for layer in tuned(model, X, rows=[8]).layers if layer.name == "unused"]
    assert unused[0].kernel != "dense" and "never called" in unused[0].reason


def test_a_mask_that_a_parent_would_bypass_is_refused():
    model, keep = Reader(), torch.rand(24, 24) < 0.2
    with pytest.raises(ValueError, match=r"masks\['read'\] covers non-zero weights.*bypass"):
        sparta_tune.tune(model, X, masks={"called": keep, "read": keep})
    model.read.weight.data *= keep
    tuned(model, X, masks={"called": keep, "read": keep})
    hidden = linear(X, model.called.weight * keep, model.called.bias)
    close(run_sparse(model, X), linear(hidden, model.read.weight))


def test_tied_weights_and_one_module_under_two_names():
    shared, tied = pruned(nn.Linear(24, 24)), nn.Linear(24, 24)
    tied.weight = shared.weight
    model, twin = with_twin(nn.Sequential(shared, tied, shared))
    assert [layer.name for layer in tuned(model, X).layers] == ["0", "1"]
    assert model[0].weight is model[1].weight
    with torch.no_grad():
        model[0].weight.mul_(2)
        twin[0].weight.mul_(2)
    close(run_sparse(model, X, kernels=3), twin(X))
    keep = shared.weight != 0
    with pytest.raises(ValueError, match="other name"):
        sparta_tune.tune(model, X, masks={"0": keep, "2": ~keep})


def test_users_hooks_keep_working():
    model, twin = with_twin(mlp())
    for one in (model, twin):
        one[0].register_forward_pre_hook(lambda module, args: (args[0] * 2,))
    tuned(model, X)
    for one in (model, twin):
        one[0].register_forward_hook(lambda module, args, y: y.relu_())
    close(run_sparse(model, X, kernels=2), twin(X))


def test_a_forward_of_its_own_is_left_alone():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Renamed(nn.Linear):
        pass

    model = pruned(nn.Sequential(Doubled(24, 24), nn.Linear(24, 24), Renamed(24, 24)))
    model[1].forward = torch.tanh
    expected = model(X)
    reasons = {layer.name: layer.reason for layer in tuned(model, X).layers}
    assert reasons == {"0": "Doubled has its own forward", "1": "its forward has been replaced", "2": ""}
    close(run_sparse(model, X, kernels=1), expected)
    with pytest.raises(ValueError, match="cannot be applied: Doubled has its own forward"):
        sparta_tune.tune(model, X, masks={"0": torch.eye(24)})


def test_a_layer_that_starts_at_zero_still_learns():
    model = nn.Sequential(mlp(), nn.Linear(17, 4))
    nn.init.zeros_(model[1].weight)
    assert "1" not in {layer.name for layer in tuned(model, X).layers}
    model(X).sum().backward()
    assert model[1].weight.grad.count_nonzero() > 50


def test_dead_rows_and_columns_run_as_a_smaller_product():
    layer = nn.Linear(24, 40)
    layer.weight.data[::2], layer.weight.data[:, ::2] = 0, 0
    expected = layer(X)
    assert tuned(layer, X, family="block").layers[0].kernel == "block"
    close(run_sparse(layer, X), expected)


@pytest.mark.parametrize(
    "tool",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.1),
        nn.utils.parametrizations.weight_norm,
    ],
)
def test_a_mask_is_refused_where_a_parent_reads_a_computed_weight(tool):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.called = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.called(x) @ self.read.weight

    model, x, mask = Reader(), torch.randn(4, 8), torch.rand(8, 8) < 0.3
    tool(model.read), tool(model.called)
    with pytest.raises(ValueError, match="would bypass the mask"):
        tuned(model, x, masks={"read": mask})
    tuned(model, x, masks={"called": mask})


class WrittenOut(nn.Linear):
    def forward(self, input):
        product = input @ self.weight.T
        return product if self.bias is None else product + self.bias


class NoBias(nn.Linear):
    def forward(self, input):
        return input @ self.weight.T


class Doubled(nn.Linear):
    def forward(self, input):
        return nn.functional.linear(input, self.weight, self.bias) * 2


@pytest.mark.parametrize("kind", [WrittenOut, NoBias, Doubled])
def test_a_subclass_is_tuned_only_if_its_forward_is_the_plain_product(kind):
    layer, x = pruned(kind(24, 40)), torch.randn(9, 24)
    expected = layer(x)
    assert (tuned(layer, x).layers[0].kernel != "dense") == (kind is WrittenOut)
    close(layer(x), expected)
