"""What becomes a chain, and that it computes what its operators do."""

import copy
import math

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import sparta_tune
from sparta_tune.ops.chain import Chain
from tests.graph.bound import fuse, run_fused
from tests.model.winners import close, pruned


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.norm, self.gain = function, nn.LayerNorm(24), nn.Parameter(torch.randn(24))
        self.up, self.gate, self.down = nn.Linear(24, 40), nn.Linear(24, 40, bias=False), nn.Linear(40, 24)
        self.norm.load_state_dict({"weight": torch.randn(24), "bias": torch.randn(24)})
        pruned(self, 0.85)

    def forward(self, x):
        return self.function(self, x)


def steps(regions):
    chains = [Chain.of(region.settings) for region in regions]
    return [" ".join(step.kind for step in chain.steps if step.kind != "input") for chain in chains]


def written_out(m, x):
    h = m.up(m.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)))
    h = 0.5 * h * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * torch.pow(h, 3.0))))
    return m.down(F.dropout(h, 0.5, training=False).float()) * 0.5 + m.gain


def in_place(m, x):
    y = m.down(F.relu(m.up(x), inplace=True))
    y += x
    return m.norm(y)


def input_overwritten(m, x):
    x = x.clone()
    h = F.gelu(m.up(x))
    x.mul_(3)
    return m.down(h * m.gate(x)) + x


def intermediate_overwritten(m, x):
    h = m.up(x)
    alias = h[..., :5]
    return m.down(h.relu_()) + x, alias


def intermediates_used(m, x):
    h = m.up(x)
    total = h.sum()
    active = F.silu(h)
    return m.down(active), active, total


CASES = {
    "gated": (
        lambda m, x: x + m.down(F.silu(m.gate(y := m.norm(x))) * m.up(y)),
        ["layer_norm linear silu linear mul linear add"],
    ),
    "written_out": (written_out, ["rms_norm linear gelu_tanh linear affine affine"]),
    "in_place": (in_place, ["linear relu linear add layer_norm"]),
    "nearly_gelu": (lambda m, x: m.norm(m.down((h := m.up(x)) * torch.sigmoid(1.7 * h))), None),
    "nearly_relu": (lambda m, x: m.norm(m.down((h := m.up(x)) * torch.sigmoid(100 * h))), None),
    "input_overwritten": (input_overwritten, ["linear gelu", "linear mul linear add"]),
    "intermediate_overwritten": (intermediate_overwritten, ["linear add"]),
    "intermediates_used": (intermediates_used, ["linear silu linear"]),
    "broadcast_residual": (lambda m, x: m.down(F.gelu(m.up(x))) + x[:1], ["linear gelu linear"]),
    "strides_matter": (
        lambda m, x: (
            (x.transpose(0, 1).contiguous().transpose(0, 1) + m.down(m.up(x))).transpose(0, 1).view(-1)
        ),
        ["linear linear"],
    ),
    "dropout_in_training": (lambda m, x: m.down(F.dropout(F.gelu(m.up(x)), 0.5)), ["linear gelu"]),
}


@pytest.mark.parametrize("case", CASES)
def test_operators_become_chains_that_compute_the_same(case):
    function, expected = CASES[case]
    model = Net(function)
    twin, regions = copy.deepcopy(model), fuse(model, "chain", torch.randn(3, 22, 24))
    assert steps(regions) == expected or (expected is None and "gelu" not in "".join(steps(regions)))
    for x in (torch.randn(3, 22, 24), 5 * torch.randn(7, 31, 24)):
        torch.manual_seed(1)
        found = run_fused(model, x, regions=len(regions))
        torch.manual_seed(1)
        close(found, twin(x), 1e-4)
    assert len(model.forward.traces) == 1


SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
MODELS = {
    "Bert": (SIZES, "linear add layer_norm linear gelu linear add layer_norm"),
    "Llama": (SIZES, "linear add rms_norm linear silu linear mul linear add rms_norm"),
    "GPT2": (
        {"n_embd": 32, "n_layer": 1, "n_head": 2},
        "linear add layer_norm linear gelu_tanh linear add layer_norm",
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_transformers_block_is_two_chains_around_its_attention(name):
    config = getattr(transformers, f"{name}Config")(**MODELS[name][0], vocab_size=50)
    model, ids = transformers.AutoModel.from_config(config).eval(), torch.randint(50, (4, 20))
    sparta_tune.sparsify.prune(model, 0.85)
    twin, regions = copy.deepcopy(model), fuse(model, "chain", ids)
    assert steps(regions)[1:] == [MODELS[name][1]]
    close(run_fused(model, ids[1:, 3:], regions=2)[0], twin(ids[1:, 3:])[0])
    if name == "Bert":
        with torch.no_grad():
            found, expected = (m(ids, output_hidden_states=True).hidden_states for m in (model, twin))
        close(found, expected)
        close(run_fused(model, ids, regions=2)[0], twin(ids)[0])


def test_rows_keep_to_themselves():
    model, x = Net(CASES["gated"][0]), torch.randn(70, 24)
    fuse(model, "chain", x)
    clean = run_fused(model, x, regions=1)
    x[5, 3], x[69] = math.nan, math.inf
    found = run_fused(model, x, regions=1)
    assert found.isnan().any(1).nonzero().flatten().tolist() == [5, 69]
    assert torch.equal(found[6:69], clean[6:69])
