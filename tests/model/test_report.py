"""What a person reads."""

import types

import pytest
import torch
from torch import nn

import sparta_tune
from sparta_tune.model import LayerReport, Report
from tests.model.winners import mlp, seed

X = torch.randn(8, 24, generator=torch.Generator().manual_seed(1))


def test_thirty_blocks_fit_on_a_screen_below_the_summary():
    layers = [
        LayerReport(
            f"blocks.{block}.{name}", rows, "forward", 0.9, "unstructured", {}, 2.0, 1.0 + block / 100
        )
        for block in range(30)
        for name in ("fc1", "attention")
        for rows in (1, 16)
    ]
    layers[0] = LayerReport("blocks.0.fc1", 1, "forward", 0.9, reason="it is slower")
    report = Report(layers, 40, 1.5, dense_ms=30, tuned_ms=20)
    lines = str(report).splitlines()
    assert "1.50x as fast" in lines[0] and len(lines) < 12
    assert [line.split()[:2] for line in lines if line.startswith("blocks")] == [
        ["blocks.0.fc1", "forward"],
        ["blocks.*.fc1", "x30"],
        ["blocks.*.attention", "x30"],
        ["blocks.*.attention", "x30"],
        ["blocks.*.fc1", "x29"],
    ]
    assert len(report.table().splitlines()) == 121 and len(report.to_dict()["layers"]) == 120


def test_the_time_is_split_and_the_next_step_named(monkeypatch):
    model, ticks = nn.Sequential(mlp(), nn.Linear(17, 4)), iter(range(10**9))
    seed(model, X)
    monkeypatch.setattr("sparta_tune.model.samples.sample.Sample.clock", lambda self: next(ticks))
    report = sparta_tune.tune(model, X)
    assert report.time_split["kernels"] == 2 * report.time_split["dense layers"] > 0
    assert sum(report.time_split.values()) == pytest.approx(1)
    assert 'Next: precision="int8"' in str(report)


@pytest.mark.parametrize("inputs", ["a text", ["one", "two"]])
def test_texts_get_a_hint(inputs):
    with pytest.raises((TypeError, ValueError), match="tokenizer"):
        sparta_tune.tune(mlp(), inputs)


def test_a_pipeline_gets_a_hint():
    with pytest.raises(TypeError, match=r"tune\(pipe.model"):
        sparta_tune.tune(types.SimpleNamespace(model=mlp()), ["a text"])
