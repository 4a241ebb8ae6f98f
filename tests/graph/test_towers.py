"""Dead heads, padding and unread tokens are not computed, and the results are those of the dense model."""

import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers import BatchEncoding

import sparta_tune
from sparta_tune.backends import Unavailable
from tests.graph.bound import fuse, run_fused
from tests.graph.text_models import BUILDERS, MaskedMean, text_model, with_dead_parts
from tests.model.winners import close, pruned, seed

IDS = torch.randint(3, 99, (6, 21), generator=torch.Generator().manual_seed(0))
MASK = torch.ones_like(IDS)
MASK[0, 4:] = MASK[1, :9] = MASK[2, 2:15:2] = MASK[3] = 0  # right, left, holes and an empty row


class Called(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        found = self.model(input_ids=ids, attention_mask=mask)
        return (found,) if isinstance(found, torch.Tensor) else found.to_tuple()


def fused(model, **options):
    model = Called(model).eval()
    twin = copy.deepcopy(model)
    fuse(model, None, IDS, MASK, has_towers=True, **options)
    return model, twin


@torch.no_grad()
def steps(model, family, *inputs):
    """The arguments of a call's steps on this kind of kernel."""
    model(*inputs)
    ran = sparta_tune.last_call(model)
    assert "unfused" not in ran.regions.values() and not ran.notes
    return [step.arguments for plan in ran.plans for step in plan.steps if step.kernel.startswith(family)]


@pytest.mark.parametrize("name", BUILDERS)
@torch.no_grad()
def test_any_padding_gives_the_dense_results(name):
    model, twin = fused(with_dead_parts(text_model(name)))
    assert len(steps(model, "packed", IDS, MASK)) == 2 or name == "deberta"

    @settings(max_examples=15)
    @given(st.integers(2, 6), st.integers(2, 21), st.sampled_from([0, 0.3, 0.8, 1]), st.randoms())
    def right(batch, length, share, chance):
        ids = IDS[:batch, :length].contiguous()
        mask = torch.tensor([[chance.random() < share for _ in range(length)] for _ in range(batch)]).long()
        close(model(ids, mask), twin(ids, mask), 1e-4)

    right()
    close(model(IDS, MASK), twin(IDS, MASK), 1e-4)
    ran = sparta_tune.last_call(model)
    assert (
        sum(name.startswith("attention") for name in ran.regions) == 2
        and "unfused" not in ran.regions.values()
    )
    assert "dense" not in [kernel for layer, kernel in ran.layers.items() if ".1." in layer]


@pytest.mark.parametrize("name", ["bert", "modernbert", "falcon"])
def test_a_classifier_computes_live_heads_real_tokens_and_one_token_of_the_last_block(name):
    model, _ = fused(with_dead_parts(text_model(name)))
    mask = MASK[[0, 2, 4]]
    real, inputs = int(mask.sum()), (IDS[:3], mask)
    attention, chains = (steps(model, family, *inputs) for family in ("packed", "panels"))
    assert [(step["heads"], step["tokens"]) for step in attention] == [(2, real + (name == "falcon")), (3, 3)]
    assert {step["rows"] for step in chains} == {attention[0]["tokens"], 3} and chains[-1]["rows"] == 3


@torch.no_grad()
def test_padding_is_computed_only_where_an_output_shows_it():
    encoder, rows = text_model("encoder"), MASK.numel()
    shown, _ = fused(copy.deepcopy(encoder))
    assert steps(shown, "panels", IDS, MASK)[0]["rows"] == rows
    pooled, twin = fused(MaskedMean(copy.deepcopy(encoder)))
    assert steps(pooled, "panels", IDS, MASK)[0]["rows"] < MASK.sum() + 16 < rows
    close(pooled(IDS, MASK), twin(IDS, MASK))
    for mask in (MASK, MASK * 0):
        close(pooled(IDS, mask), twin(IDS, mask))

    skipping, twin = fused(encoder, skip_padding=True)
    assert (
        steps(skipping, "panels", IDS[:3], MASK[:3])[0]["rows"] == MASK[:3].sum() + 1
    )  # the pooler reads one
    (hidden, first), (expected, expected_first) = skipping(IDS, MASK), twin(IDS, MASK)
    close((hidden, first), (expected * MASK[..., None], expected_first))


@torch.no_grad()
def test_skip_padding_changes_no_sum_over_tokens():
    class Summed(MaskedMean):
        def forward(self, **inputs):
            return self.encoder(**inputs)[0].sum(1)

    model, twin = fused(Summed(text_model("encoder")), skip_padding=True)
    close(model(IDS, MASK), twin(IDS, MASK), 1e-4)


@torch.no_grad()
def test_a_sublayer_with_nothing_left_is_its_bias():
    dense = text_model("bert")
    first, second = dense.bert.encoder.layer
    first.output.dense.weight.zero_(), second.attention.output.dense.weight.zero_()
    model, twin = fused(dense)
    assert len(steps(model, "packed", IDS, MASK)) == 1
    close(model(IDS, MASK), twin(IDS, MASK))
    used = {layer.weight.name for region in model.forward.regions.values() for layer in region.layers}
    assert not [name for name in used if "0.intermediate" in name or "1.attention" in name]
    assert any("1.intermediate" in name for name in used)


@torch.no_grad()
def test_a_head_that_comes_back_to_life_and_new_positions_show_in_a_short_sentence():
    model, twin = fused(with_dead_parts(text_model("bert")))
    inputs, regions = (IDS[:2, :5], MASK[:2, :5] * 0 + 1), len(model.forward.regions)
    for change, running in [
        (lambda bert: bert.embeddings.position_embeddings.weight.data.mul_(2), regions),
        (lambda bert: bert.encoder.layer[0].attention.self.query.bias.data.add_(1), regions),
        (lambda bert: bert.encoder.layer[0].attention.output.dense.weight.data[3].fill_(1), 0),
    ]:
        before = model(*inputs)
        change(model.model.bert), change(twin.model.bert)
        close(found := run_fused(model, *inputs, regions=running), twin(*inputs))
        assert not torch.allclose(found[0], before[0])


def test_gradients_are_those_of_the_dense_model_at_dead_heads_too():
    dense = text_model("bert", sparsity=0)
    dense.bert.encoder.layer[0].attention.output.dense.weight.data[:, :12] = (
        0  # too little to count as pruned
    )
    model, twin = fused(dense)
    for one in (model, twin):
        one(IDS, MASK)[0].square().sum().backward()
    assert "unfused" not in list(sparta_tune.last_call(model).regions.values())[:2]
    close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()], 1e-4)
    assert model.model.bert.encoder.layer[0].attention.output.dense.weight.grad.all()


@torch.no_grad()
def test_a_saved_model_keeps_its_towers():
    model, twin = fused(with_dead_parts(text_model("encoder")), skip_padding=True)
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert [step["heads"] for step in steps(loaded, "packed", IDS, MASK)] == [2, 3]
    close(loaded(IDS, MASK)[0], twin(IDS, MASK)[0] * MASK[..., None])


@torch.no_grad()
def test_with_no_kernels_smaller_dense_layers_run(monkeypatch):
    def no_compiler(self):
        raise Unavailable("there is no compiler")

    monkeypatch.setattr("sparta_tune.backends.cpu.Cpu.compiler", no_compiler)
    model = Called(with_dead_parts(text_model("bert", sparsity=0))).eval()
    twin, shapes = copy.deepcopy(model), []
    with pytest.warns(UserWarning, match="no winner"):
        sparta_tune.load(model, (IDS, MASK), fuse=True)
    monkeypatch.setattr(
        "sparta_tune.graph.parts.linear", lambda x, w, b: shapes.append(w.shape) or x @ w.T + b
    )
    close(model(IDS, MASK), twin(IDS, MASK))
    assert shapes[:6] == [(24, 48)] * 3 + [(48, 24), (60, 48), (48, 60)]


@pytest.mark.usefixtures("kernels_win")
def test_tune_and_load_in_int8_with_gradients_on():
    model = Called(with_dead_parts(text_model("encoder", sparsity=0))).eval()
    served, twin = copy.deepcopy(model), copy.deepcopy(model)
    options = {"precision": "int8", "fuse": True, "skip_padding": True}
    seed(model, (IDS, MASK), precision="int8", family="dense_int8")
    report = sparta_tune.tune(model, (IDS, MASK), max_trials=1, **options)
    assert 0 < report.error < 0.05 and "embedding" in report.in_torch and "Torch still runs" in str(report)
    sparta_tune.load(served, (IDS, MASK), strict=True, **options)
    for one in (served, twin):
        (one(IDS, MASK)[0] * MASK[..., None]).sin().sum().backward()
    assert "unfused" not in sparta_tune.last_call(served).regions.values()
    close(served(IDS, MASK)[0], twin(IDS, MASK)[0] * MASK[..., None], 0.15)
    found, expected = (one.model.embeddings.word_embeddings.weight.grad for one in (served, twin))
    assert (found - expected).norm() < 0.05 * expected.norm()
    with pytest.raises(ValueError, match="skip_padding needs fuse=True"):
        sparta_tune.tune(twin, (IDS, MASK), skip_padding=True)


@pytest.mark.usefixtures("kernels_win")
@torch.no_grad()
def test_a_cache_that_was_tuned_without_towers_still_fuses(monkeypatch):
    model = Called(text_model("bert")).eval()
    served, expected = copy.deepcopy(model), model(IDS, MASK)
    seed(model, (IDS, MASK))
    with monkeypatch.context() as earlier:
        earlier.setattr("sparta_tune.graph.trace.build_towers", lambda *_: [])
        sparta_tune.tune(model, (IDS, MASK), fuse=True, max_trials=1)
    report = sparta_tune.load(served, (IDS, MASK), fuse=True, strict=True)
    close(run_fused(served, IDS, MASK, regions=len(report.regions)), expected)


@pytest.mark.usefixtures("kernels_win")
@torch.no_grad()
def test_clips_text_features_are_fused():
    model = text_model("clip", whole=True)
    expected = model.get_text_features(IDS, MASK).pooler_output
    seed(model, sample := lambda m: m.get_text_features(IDS, MASK).pooler_output)
    sparta_tune.tune(model, sample, fuse=True, max_trials=1)
    close(sample(model), expected, 1e-4)
    regions = sparta_tune.last_call(model).regions
    assert sum(name.startswith("attention") for name in regions) == 2 and "unfused" not in regions.values()


class Pooled(MaskedMean):
    def __init__(self, pool):
        super().__init__(text_model("encoder"))
        self.pool = pool

    def forward(self, **inputs):
        found = self.encoder(**inputs)
        return self.pool(found[0], inputs["attention_mask"][..., None]) + found[1]


@pytest.mark.parametrize(
    "pool",
    [
        lambda x, mask: (x * mask.type_as(x)).sum(1),
        lambda x, mask: x.masked_fill(mask == 0, -9).amax(1),
        lambda x, mask: torch.where(mask.bool(), x, 0).sum(1) + x[..., 0, :],
    ],
)
def test_ways_to_pool_skip_padding_and_keep_their_gradients(pool):
    model, twin = fused(Pooled(pool))
    assert steps(model, "panels", IDS[:3], MASK[:3])[0]["rows"] == MASK[:3].sum() + 1
    found, expected = (one(IDS[:3], MASK[:3])[0] for one in (model, twin))
    (found.sin().sum() + expected.sin().sum()).backward()
    close(found, expected, 1e-4)
    pooler, expected_pooler = (one.model.encoder.pooler.dense for one in (model, twin))
    close(pooler.weight.grad * (pooler.weight != 0), expected_pooler.weight.grad * (pooler.weight != 0), 1e-4)


class Squashing(nn.Module):
    """A step that no chain takes lies between its blocks."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(24, 24) for _ in range(8))

    def forward(self, x, mask):
        for block in (self.layers[:4], self.layers[4:]):
            q, k, v = (layer(x).unflatten(-1, (2, 12)).transpose(1, 2) for layer in block[:3])
            heads = nn.functional.scaled_dot_product_attention(q, k, v, mask)
            x = (x + block[3](heads.transpose(1, 2).flatten(2))).tanh()
        return x


@torch.no_grad()
def test_two_towers_and_a_mask_that_the_caller_writes_again():
    model, x, mask = pruned(Squashing()).eval(), torch.randn(2, 7, 24), torch.rand(2, 1, 7, 7) < 0.6
    twin, reused = copy.deepcopy(model), mask.clone()
    fuse(model, None, x, reused, has_towers=True)
    assert len(steps(model, "packed", x, reused)) == len(model.forward.last.towers) == 2
    reused.logical_not_()
    for one in (mask, reused):
        close(model(x, one), twin(x, one))


@torch.no_grad()
def test_with_no_attention_left_skip_padding_keeps_the_real_tokens():
    dense = text_model("encoder")
    for block in dense.encoder.layer:
        block.attention.output.dense.weight.zero_()
    model, twin = fused(dense, skip_padding=True)
    close(*(one(IDS, MASK)[0] * MASK[..., None] for one in (model, twin)))


@torch.no_grad()
def test_a_call_that_fills_a_cache_has_regions_of_its_own():
    model = text_model("llama")
    expected = model(IDS).logits
    fuse(model, None, IDS, has_towers=True)
    close(model(IDS, use_cache=True).logits, expected, 1e-4)
    assert not sparta_tune.last_call(model).notes


@pytest.mark.usefixtures("kernels_win")
@torch.no_grad()
def test_skip_padding_stops_where_the_graph_breaks():
    class Checking(MaskedMean):
        def forward(self, ids, mask):
            assert int(mask.sum())
            return self.encoder(ids, mask)[0].mean(1)

    model, sample = Checking(text_model("encoder")).eval(), (IDS, torch.ones_like(MASK))
    expected = model(IDS, MASK)
    seed(model, sample)
    sparta_tune.tune(model, sample, fuse=True, skip_padding=True, max_trials=1)
    close(model(IDS, MASK), expected, 1e-4)
    assert sparta_tune.last_call(model).plans


@pytest.mark.usefixtures("kernels_win")
@torch.no_grad()
def test_a_model_that_fills_in_a_tokenizers_output_is_traced_whole_and_ahead():
    class Features(MaskedMean):
        def forward(self, features):
            features["embedding"] = super().forward(**features)
            return features

    def features(rows):
        return BatchEncoding({"input_ids": IDS[:rows], "attention_mask": MASK[:rows]})

    model = Features(text_model("encoder")).eval()
    expected = model(features(3))["embedding"]
    seed(model, sample := lambda m: m(features(3))["embedding"])
    sparta_tune.tune(model, sample, fuse=True, max_trials=1)
    traces = list(model.forward.traces)
    with torch.inference_mode():
        assert steps(model, "panels", features(1))[0]["rows"] == MASK[0].sum()
        close(model(features(1))["embedding"], expected[:1], 1e-4)
    assert model.forward.traces == traces
