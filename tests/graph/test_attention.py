import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tests.graph.bound import fuse, run_fused
from tests.model.winners import close, pruned

HEADS, DIM = 4, 32


class Attention(nn.Module):
    def __init__(self, attend, kv_heads=HEADS):
        super().__init__()
        self.attend, self.split = attend, [HEADS, kv_heads, kv_heads]
        self.qkv = nn.Linear(24, sum(self.split) * DIM)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(-1, (-1, DIM)).transpose(1, 2).split(self.split, 1)
        return self.attend(q, k, v, mask)


def merged(heads):
    return heads.transpose(1, 2).flatten(2)


def additive(mask):
    return torch.zeros(mask.shape).masked_fill(~mask, -math.inf)


def repeated(x):
    batch, heads, tokens, dim = x.shape
    return x[:, :, None, :, :].expand(batch, heads, 2, tokens, dim).reshape(batch, heads * 2, tokens, dim)


def written_out(q, k, v, mask):
    scores = q @ k.transpose(-1, -2) / math.sqrt(q.size(-1)) + additive(mask)
    return merged(nn.functional.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype) @ v)


def filled(q, k, v, mask):
    scores = torch.matmul(q * -0.3, k.permute(0, 1, 3, 2)).masked_fill(~mask, -1e9)
    return scores.softmax(3).matmul(v).reshape(q.shape).view(-1, DIM)


def flattened(q, k, v, mask):
    q, k, v = (part.flatten(0, 1) for part in (q, k, v))
    dropped = ~mask.expand(-1, HEADS, -1, -1).flatten(0, 1)
    return torch.bmm(torch.softmax(torch.bmm(q, k.transpose(1, 2)).masked_fill(dropped, -math.inf), -1), v)


def shows_weights(q, k, v, mask):
    weights = (q @ k.transpose(2, 3)).softmax(-1)
    return weights @ v, weights


FORMS = {
    "function": (lambda q, k, v, mask: merged(sdpa(q.contiguous(), k, v, mask)), HEADS, 1),
    "causal": (lambda q, k, v, mask: sdpa(q, k, v, is_causal=True, scale=0.5, enable_gqa=True), 2, 1),
    "repeated": (lambda q, k, v, mask: merged(sdpa(q, repeated(k), v.repeat_interleave(2, 1), mask)), 2, 1),
    "written out": (written_out, HEADS, 1),
    "filled": (filled, HEADS, 1),
    "flattened": (flattened, HEADS, 1),
    "keys are values": (lambda q, k, v, mask: sdpa(q, both := k * 0.5, both), HEADS, 1),
    "one head of queries": (lambda q, k, v, mask: sdpa(q[:, :1], repeated(k), repeated(v)), 1, 0),
    "shows weights": (shows_weights, HEADS, 0),
    "over queries": (lambda q, k, v, mask: (q @ k.transpose(2, 3)).softmax(-2) @ v, HEADS, 0),
    "scaled by length": (
        lambda q, k, v, mask: (q @ k.transpose(2, 3) / q.shape[2]).softmax(-1) @ v,
        HEADS,
        0,
    ),
    "adds flags": (lambda q, k, v, mask: (q @ k.transpose(2, 3) + mask).softmax(-1) @ v, HEADS, 0),
}


def sample(batch, tokens, queries=1):
    """The first sequence keeps no key."""
    mask = torch.rand(batch, 1, queries, tokens) < 0.7
    mask[0] = False
    return torch.randn(batch, tokens, 24), mask


@pytest.mark.parametrize("form", FORMS)
def test_each_form_matches_torch_at_any_size(form):
    attend, kv_heads, regions = FORMS[form]
    model = pruned(Attention(attend, kv_heads)).eval()
    twin = copy.deepcopy(model)
    fuse(model, "dense_attention", *sample(3, 20))
    for inputs in [sample(3, 20), sample(5, 131), sample(2, 13)]:
        found = run_fused(model, *inputs, regions=regions)
        torch.testing.assert_close(found, twin(*inputs), rtol=1e-5, atol=1e-5, equal_nan=True)


def test_another_kind_of_mask_needs_no_search():
    model = pruned(Attention(FORMS["function"][0])).eval()
    twin = copy.deepcopy(model)
    fuse(model, "dense_attention", *sample(3, 20))
    x, pairs = sample(2, 30, 30)
    for mask in (additive(pairs), None):
        close(run_fused(model, x, mask, regions=1), twin(x, mask))


def test_it_may_be_lowered_where_its_projections_may():
    model = pruned(Attention(FORMS["function"][0])).eval()
    (region,) = fuse(model, "dense_attention", *sample(3, 20), precision="int8")
    assert (region.name, region.slot.precision) == ("attention after qkv", "bfloat16")
