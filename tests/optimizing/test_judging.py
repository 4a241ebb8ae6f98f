"""Agreement in a task's terms, allowances for luck, and prices."""

import pytest
import scipy.stats
import torch
from torch import nn

from sparta_tune.optimizing import agreement, prices
from sparta_tune.optimizing.judge import Judge
from sparta_tune.pruning.structure.allocation import Form, allocate
from sparta_tune.pruning.structure.answers import Answers, Batch
from sparta_tune.pruning.structure.sensing import sense
from sparta_tune.pruning.structure.shrinking import Shrinking
from tests.pruning.models import mlp, padded, tiny
from tests.pruning.test_structure import anatomy_of


def test_labels_count_as_they_are_unless_one_is_most_of_them():
    even, rare = torch.arange(1000) % 2, (torch.arange(1000) < 50).long()
    assert agreement.agreement("labels", even.where(torch.arange(1000) >= 20, 0), even).value == 0.99
    assert agreement.agreement("labels", torch.zeros(1000).long(), rare).value < 0.7


def test_scores_and_similarities_count_by_their_order():
    dense, noise = torch.randn(2, 300, 8)
    found = agreement.agreement("scores", (dense + noise / 3)[:, :1].exp(), dense[:, :1])
    assert found.value == pytest.approx(scipy.stats.spearmanr((dense + noise / 3)[:, 0], dense[:, 0])[0])
    assert 0.001 < found.error < 0.02
    turned = dense @ torch.linalg.qr(torch.randn(8, 8)).Q
    assert agreement.agreement("embeddings", turned, dense).value > 0.9999
    assert agreement.with_index(turned, dense) < 0.5 < 0.999 < agreement.with_index(dense, dense)


@pytest.mark.parametrize("metric", [None, iter([1.0, 0.98, 1.0]).__next__])
def test_a_lucky_candidate_is_not_believed(metric):
    model, x = mlp(), torch.randn(2000, 16) * 5
    batch = Batch(lambda m: m(x), "a batch")
    judge = Judge(Answers(model, batch), [[batch]], metric, 0.9, 1)
    model[0].weight.data *= 1.1
    _, second = judge(), judge()
    assert second.measured - 0.02 < judge.quality(second) < second.measured - 0.001


@pytest.mark.parametrize(
    ("head", "kind", "rows"),
    [
        (None, "labels", 40),
        (lambda x: {"start_logits": x[..., 0], "end_logits": x[..., 1]}, "labels", 6),
        (lambda x: {"logits": x[:, 0, :1]}, "scores", 6),
        (lambda x: x, "embeddings", 6),
    ],
)
def test_answers_leave_out_padding(head, kind, rows):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.tagger = tiny("bert"), nn.Linear(16, 3)

        def forward(self, **inputs):
            tokens = self.body(**inputs)[0]
            return (head or self.tagger)(tokens)

    model, batches = Model(), [Batch(lambda m, at=at: m(**padded(at)), "a batch") for at in (0, 7)]
    answers = Answers(model, batches[0])
    assert answers.kinds[0] == kind and len(answers.of(batches[0])[0]) == rows
    torch.testing.assert_close(*map(answers.of, batches))


@pytest.mark.parametrize(("gain", "run"), [(1, 0), (30, 4)])
def test_a_pattern_is_chosen_only_where_its_kernel_is_fast(gain, run, monkeypatch):
    def timed(tuner, weight, rows, kind, narrower):
        work = weight.numel() // narrower
        return prices._Timing([1, 100], [n * work / (gain if kind[0] == 4 else 1) for n in (1, 100)], work)

    monkeypatch.setattr(prices, "_timed", timed)
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))
    for layer in model[::2]:  # a few runs of each row do all its work
        layer.weight.data *= (0.01 + (torch.rand(64, 16) < 0.25)).repeat_interleave(4, 1)
    own, batch = anatomy_of(model, {"input": torch.randn(2000, 64)})
    cut, rates, (sublayer,) = own.whole(), prices.Rates(["int8", None]), own.sublayers
    rates.measure(None, own.sublayers, 50, 60)
    moments = sense(cut, own.answers, [batch])[0]
    priced = prices.Prices(rates, own.sublayers, moments, [1, 50])
    assert priced(sublayer, Form(32, precision="int8")) == pytest.approx(0.5)
    shrinking = Shrinking(cut, moments, priced.unpruned)
    form = allocate(shrinking.options(priced), 0.25)[sublayer].form
    shrinking.remove({sublayer: form})
    shrinking.thin({sublayer: form})
    cut.write()
    runs = (model[0].weight != 0).view(-1, 4).sum(1)
    assert form.run == run and set(runs.tolist()) == {0, 4}
    assert float(runs.float().mean()) / 4 == pytest.approx(form.groups / 64 * (1 - form.sparsity), abs=0.01)
