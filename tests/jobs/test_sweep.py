"""`sweep`, as a function and as a command."""

import copy
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import sparta_tune
from sparta_tune.jobs import sweep as sweeping
from sparta_tune.store import Cache
from sparta_tune.tuning import Tuner
from sparta_tune.tuning.timing import race
from tests.pruning.models import Growing, saved_text_model


@pytest.fixture(autouse=True)
def copies(monkeypatch):
    """The pruned copies, as they are tuned. The nth then takes `6 / n` ms, and dense takes 12."""
    seen = []

    def tune(model, *args, **options):
        seen.append(copy.deepcopy(model))
        return sparta_tune.tune(model, *args, **options)

    monkeypatch.setattr(sweeping, "tune", tune)
    monkeypatch.setattr(sweeping, "race", lambda *_, **__: [12e-3, 6e-3 / len(seen)])
    return seen


def test_each_point_is_a_copy_pruned_to_its_sparsity_in_whole_blocks(copies):
    found = sparta_tune.sweep((8, 20, 16), sparsities=[0.75, 0.5], blocks=[(1, 1), (4, 2)])
    expected = [(0.5, (1, 1), 2), (0.75, (1, 1), 4), (0.5, (4, 2), 6), (0.75, (4, 2), 8)]
    assert [(point.sparsity, point.block, point.speedup) for point in found.points] == expected
    for point, layer in zip(found.points, copies, strict=True):
        zeros = (layer.weight == 0).float()
        assert zeros.shape == (16, 20) and zeros.mean() == point.sparsity and point.kernels == ("good",)
        assert set(nn.functional.avg_pool2d(zeros[None], point.block).unique().tolist()) == {0, 1}
    table = [line.split() for line in str(found).splitlines()[1:]]
    assert table == [["block", "50%", "75%"], ["1x1", "2.00x", "4.00x"], ["4x2", "6.00x", "8.00x"]]


def test_a_model_is_left_as_it_was_and_blocks_need_not_divide_it(copies, monkeypatch):
    monkeypatch.setattr(sweeping, "race", race)
    model = nn.Sequential(nn.Linear(17, 23), nn.BatchNorm1d(23), nn.Linear(23, 9))
    before = copy.deepcopy(model.state_dict())
    (point,) = sparta_tune.sweep(model, torch.randn(8, 17), sparsities=[0.7], blocks=[(4, 4)]).points
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert point.speedup > 0 and all((copies[0][index].weight == 0).float().mean() > 0.5 for index in (0, 2))


@pytest.mark.parametrize("form", [lambda x: [x], lambda x: {"input": x}, lambda x: lambda model: model(x)])
def test_the_original_and_its_copy_are_timed_on_any_form_of_inputs(copies, monkeypatch, form):
    layer, x, outputs = nn.Linear(8, 8), torch.randn(2, 8), []

    def one_run_each(timers, *_, **__):
        outputs.extend(timer.__self__.run()[0] for timer in timers)
        return 2, 1

    monkeypatch.setattr(sweeping, "race", one_run_each)
    sparta_tune.sweep(layer, form(x), sparsities=[0.5], blocks=[(1, 1)], time_budget=0)
    torch.testing.assert_close(outputs, [layer(x), copies[0](x)])


def test_convolutions_are_pruned_too(copies):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Flatten(), nn.Linear(32, 8))
    sparta_tune.sweep(model, torch.randn(2, 4, 4, 4), sparsities=[0.5], blocks=[(4, 1)], time_budget=0)
    assert [(copies[0][index].weight == 0).float().mean() for index in (0, 2)] == [0.5, 0.5]


def test_ctrl_c_ends_the_whole_sweep(copies, monkeypatch):
    def interrupted(*args, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(Tuner, "solve", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sparta_tune.sweep((8, 16, 16))
    assert len(copies) == 1


def test_ctrl_c_while_tune_times_the_model_ends_the_sweep_too(copies, monkeypatch):
    def interrupted(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("sparta_tune.model.judging.audit.check_model", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sparta_tune.sweep((8, 16, 16))
    assert len(copies) == 1


def test_a_pattern_that_was_never_searched_does_not_pass_for_one_where_dense_won():
    found = sparta_tune.sweep((8, 16, 16), sparsities=[0.9], blocks=[(1, 1)], time_budget=0)
    _, _, row, note = str(found).splitlines()
    assert found.points[0].untuned == 1
    assert row.split() == ["1x1", "?2.00x"] and note.startswith("? Some layers were not tuned")


def test_a_block_larger_than_the_layer_is_cut_to_it(copies):
    sparta_tune.sweep((8, 16, 16), sparsities=[0.5], blocks=[(10**12, 1)], time_budget=0)
    assert (copies[0].weight == 0).all(0).sum() == 8


@pytest.mark.parametrize(
    ("made", "message"),
    [
        ("nn.Linear(8, 8), None", "sample_inputs must be a tensor"),
        ("prune.identity(nn.Linear(8, 8), 'weight'), ones(2, 8)", "cannot be copied"),
    ],
)
def test_an_unusable_factory_gets_one_line(cli, made, message):
    imports = "from torch import nn, ones\nfrom torch.nn.utils import prune\n"
    Path("unusable.py").write_text(f"{imports}def model():\n    return {made}")
    try:
        assert message in cli.refuses("sweep", "unusable:model")
    finally:
        del sys.modules["unusable"]


def test_the_command_prints_a_table_and_draws_a_plot(cli, offer):
    offer("slow")
    ran = cli("sweep", "8x20x16", "--sparsities", "0.5,0.9", "--blocks", "4x1", "--plot", "sweep.svg")
    title, _, row, note = ran.out.splitlines()
    assert "20 to 16, 8 rows, float32" in title
    assert (row.split(), note) == (["4x1", "*2.00x", "*4.00x"], "* Every layer stayed dense.")
    assert (
        ElementTree.parse("sweep.svg").getroot().tag.endswith("svg")
        and "4x1" in Path("sweep.svg").read_text()
    )


def test_a_second_sweep_of_a_shape_finds_its_winners(cli):
    for _ in range(2):
        cli("sweep", "8x20x16", "--sparsities", "0.5", "--blocks", "1x1", "--dtype", "bfloat16")
    assert [winner.key["dtype"] for winner in Cache().winners()] == ["bfloat16"]


def test_a_factory_and_json(cli, monkeypatch):
    Path("swept.py").write_text(
        "import torch\ndef model():\n    print('loading')\n    return torch.nn.Linear(8, 8), torch.ones(2, 8)"
    )
    document = cli("sweep", "swept:model", "--sparsities", "0.5", "--blocks", "2x1", "--json").json
    del sys.modules["swept"]
    point = {"sparsity": 0.5, "block": [2, 1], "dense_ms": 12, "tuned_ms": 6, "kernels": ["good"]}
    assert (document["format"], document["points"]) == (1, [point | {"untuned": 0, "speedup": 2}])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("768x3072", "expected ROWSxINxOUT"),
        ("0x8x8", "expected ROWSxINxOUT"),
        ("8x8x8 --sparsities 90", "sparsity"),
        ("8x8x8 --sparsities half", "--sparsities: expected fractions"),
        ("8x8x8 --blocks 4", "--blocks: expected shapes such as 4x1"),
        ("8x8x8 --plot sweep.txt", "--plot: expected a name"),
        ("8x8x8 --plot absent/sweep.png", "--plot: there is no folder"),
        ("8x8x8 --dtype int8", "--dtype: expected one of"),
        ("8x8x8 --device cuda:99", "cannot make a 8x8x8 layer on cuda:99"),
        ("8x8x8 --max-trials 0", "max_trials must be"),
        ("8x8x8 --blocks 4:2", "a run such as '2:4'"),
        ("8x8x8 --method best", "--method: expected one of"),
        ("8x8x8 --precision int4", "precision is 'int4'"),
        ("8x8x8 --text own.txt", "--text is for a text model"),
        (". --text absent.txt", "absent.txt: No such file"),
        ("absent:model", "No module named 'absent'"),
        ("builtins:list", "returned a list, expected (model, sample_inputs)"),
        ("builtins:list --dtype float16", "a factory places its own model"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, message):
    assert message in cli.refuses("sweep", *arguments.split())


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([(8, 8)], {}, "rows, in_features, out_features"),
        ([(8, 8, 8)], {"blocks": [4]}, "a pair"),
        ([(8, 8, 8)], {"method": "wanda"}, "needs calibration"),
        ([(8, 8, 8)], {"metric": lambda model: model.weight}, "one number"),
        ([(8, 8, 8)], {"sparsities": []}, "at least one"),
        ([nn.LayerNorm(4), torch.ones(4)], {}, "no linear layer"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        sparta_tune.sweep(*arguments, **options)


def test_quality_stands_beside_speed_for_each_pattern_and_precision(copies, tmp_path):
    layer, x = nn.Linear(18, 16), torch.randn(64, 18).cumsum(1)
    expected = copy.deepcopy(layer)
    sparta_tune.sparsify.prune(expected, 0.75, "sparsegpt", calibration=[x])

    def error(model):
        return (model(x) - layer(x)).norm()

    options = {"method": "sparsegpt", "calibration": iter([x]), "metric": error, "precision": [None, "int8"]}
    found = sparta_tune.sweep(layer, x, sparsities=[0.75], blocks=[(1, 1), "2:4"], time_budget=0, **options)
    assert found.points[0].metric == pytest.approx(error(expected).item()) and found.dense_metric == 0
    assert ((copies[2].weight[:, :16] != 0).view(-1, 4).sum(1) == 2).all() and copies[4].weight.all()
    table = [line.split() for line in str(found).splitlines()[1:-1]]
    assert [row[:4] for row in table] == [
        ["pattern", "sparsity", "precision", "speed-up"],
        ["dense", "0%", "-", "1.00x"],
        ["dense", "0%", "int8", "?10.00x"],
        ["1x1", "75%", "-", "?2.00x"],
        ["1x1", "75%", "int8", "?4.00x"],
        ["2:4", "50%", "-", "?6.00x"],
        ["2:4", "50%", "int8", "?8.00x"],
    ]
    assert (table[0][4], table[3][4]) == ("error", f"{found.points[0].metric:.4g}")
    found.plot(tmp_path / "sweep.svg")
    assert all(label in (tmp_path / "sweep.svg").read_text() for label in ["2:4 int8", "dense int8", "error"])


@pytest.mark.parametrize(("kind", "metric"), [("llama", "perplexity"), ("bert", "cosine")])
def test_the_command_takes_a_models_folder_and_judges_it_on_the_end_of_a_text(cli, copies, kind, metric):
    model, end = saved_text_model(kind)
    arguments = "sweep saved --text own.txt --sparsities 0.5 --blocks 1x4 --time-budget 0 --json"
    document = cli(*arguments.split()).json

    def score(each):
        if kind == "llama":
            return each(end, labels=end).loss.exp().item()
        return torch.cosine_similarity(*(m(end.view(4, 64))[0].mean(1) for m in (each, model))).mean().item()

    assert document["metric_name"] == metric
    found = document["dense_metric"], document["points"][0]["metric"]
    assert found == pytest.approx((score(model), score(copies[0])), rel=1e-4)
    assert (copies[0].lm_head if kind == "llama" else copies[0].pooler.dense).weight.all()
    Path("own.txt").write_text("w1 w2")
    assert "the text is too short" in cli.refuses(*arguments.split())


def test_a_metric_leaves_no_trace_in_the_original_and_draws_the_same_for_each_copy():
    model, draws = Growing(), []

    def error(other):
        draws.append(x := torch.randn(2, 12, 16))
        return (other(x) - model(x)).norm()

    options = {"sparsities": [0.5], "blocks": [(1, 1)], "time_budget": 0}
    sparta_tune.sweep(model, torch.randn(2, 4, 16), metric=error, **options)
    assert len(model.table) == model.length == 4 and torch.equal(*draws)
