"""`sparta-tune tune`: its winners are those that `load` finds for the real model."""

import dataclasses
import io
import json
import os
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune

from sparta_tune import checkpoints, load, sparsify
from sparta_tune.store import Cache, read_trials
from tests.cli.helpers import contents, mask_file
from tests.tuning.helpers import WIDTH, assert_right, finish, inputs, pruned, stack, start


def kernels(model, x, **options):
    return [layer.kernel for layer in load(model, x, strict=True, **options).layers]


def save_shards(state, folder):
    folder.mkdir()
    shards = {name: f"model-{index}.safetensors" for index, name in enumerate(state)}
    for name, shard in shards.items():
        save_file({name: state[name]}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


@pytest.mark.parametrize("suffix", [".npz", ".npy", ".mtx", ".mtx.gz", ".smtx"])
def test_a_mask_file_at_two_row_counts(cli, suffix):
    ran = cli("tune", mask_file(name=f"mask{suffix}", outs=17), "--rows", "1,7")
    assert ran.out.splitlines() == [
        f"tuned mask{suffix} (spmm, 1 row): good, 5 ms, 4.0x dense",
        f"tuned mask{suffix} (spmm, 7 rows): good, 5 ms, 4.0x dense",
        "2 tuned, 2 trials",
    ]
    layer = pruned(outs=17)
    assert kernels(layer, inputs(8), rows=[1]) == ["good", "good"]
    assert_right(layer)
    (log,) = Path("tuning_logs").iterdir()
    assert [trial.family for trial in read_trials(log)] == ["dense", "good"] * 2


SAVERS = {
    "model.safetensors": save_file,
    "sharded": save_shards,
    "model.pt": torch.save,
    "old.bin": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "nested.ckpt": lambda state, path: torch.save({"epoch": 3, "state_dict": state}, path),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SAVERS)
def test_a_checkpoint(cli, name, dtype):
    model = nn.Sequential(*stack(2), nn.Linear(WIDTH, 5)).to(dtype)
    SAVERS[name](model.state_dict(), Path(name))
    assert cli("tune", name, "--rows", 8, "--json").json["tuned"] == 2
    assert kernels(model, inputs().to(dtype)) == ["good", "good"]


def test_a_dtype_other_than_the_checkpoints_has_the_zeros_that_converting_makes(cli):
    layer = pruned()
    layer.weight.data[tuple(layer.weight.nonzero()[0])] = 1e-10
    torch.save(layer.state_dict(), "model.pt")
    cli("tune", "model.pt", "--rows", 8, "--dtype", "float16")
    assert kernels(layer.half(), inputs().half()) == ["good"]


def test_torch_prunes_mask_counts_however_few_its_zeros(cli):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), pruned())
    prune.l1_unstructured(model[0], "weight", 0.1)
    prune.random_unstructured(model[1], "weight", 0.5)
    save_file(model.state_dict(), "model.safetensors")
    ran = cli("tune", "model.safetensors", "--rows", 8, "--include", "*.weight", "--json")
    assert ran.statuses == [("0.weight", "tuned"), ("1.weight", "tuned")]
    assert kernels(model, inputs()) == ["good", "good"]


def test_a_square_conv1d_needs_its_option(cli):
    from transformers.pytorch_utils import Conv1D

    layer = Conv1D(WIDTH, WIDTH)
    layer.weight.data = pruned().weight.data
    torch.save(layer.state_dict(), "model.pt")
    cli("tune", "model.pt", "--rows", 8)
    with pytest.raises(LookupError, match="no winner for this mask"):
        kernels(layer, inputs())
    cli("tune", "model.pt", "--rows", 8, "--transposed")
    x = inputs()
    assert kernels(layer, x) == ["good"]
    torch.testing.assert_close(layer(x), x @ layer.weight + layer.bias)


def test_the_config_tells_which_layers_are_conv1d(cli):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 20, "tie_word_embeddings": False}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    sparsify.prune(model, 0.8)
    model.save_pretrained("saved")
    cli("tune", "saved", "--rows", 8)
    assert kernels(model, torch.arange(8)[None]) == ["good"] * 5


def test_the_stacked_projections_of_attention(cli):
    attention = nn.MultiheadAttention(WIDTH, 2).eval()
    attention.in_proj_weight.data = pruned(outs=3 * WIDTH).weight.data
    torch.save(attention.state_dict(), "model.pt")
    ran = cli("tune", "model.pt", "--rows", 8, "--json")
    assert ran.statuses == [(f"in_proj_weight[{part}]", "tuned") for part in "qkv"]
    assert kernels(attention, [inputs()] * 3) == ["good"] * 3


def test_both_passes(cli):
    cli("tune", mask_file(outs=17), "--rows", 8, "--backward", "--max-trials", 1)
    assert len(kernels(pruned(outs=17), inputs(), backward=True)) == 3


def test_a_second_run_needs_no_trial_unless_forced(cli):
    command = "tune", mask_file(), "--rows", 8, "--json", "--cache-dir", "mine", "--logs", "logs"
    runs = [cli(*command).json, cli(*command).json, cli(*command, "--force").json]
    assert [(run["tuned"], run["cached"], run["trials"]) for run in runs] == [(1, 0, 1), (0, 1, 0), (1, 0, 1)]
    assert sorted(os.listdir()) == ["logs", "mask0.npz", "mine"] and not list(Cache().winners())


def test_threads_are_in_the_key_and_are_put_back(cli):
    before = torch.get_num_threads()
    cli("tune", mask_file(), "--rows", 8, "--threads", before + 1)
    assert [winner.key["threads"] for winner in Cache().winners()] == [before + 1]
    assert torch.get_num_threads() == before


def test_with_no_time_the_work_is_listed_as_left(cli):
    ran = cli("tune", mask_file(), "--rows", 8, "--time-budget", 0, "--json")
    assert ran.statuses == [("mask0.npz", "left")]


def test_tensors_are_read_as_their_turn_comes_and_only_those_chosen(cli, monkeypatch):
    save_file(stack(3).state_dict(), "model.safetensors")
    real, winners_at_each_read = checkpoints.entries, []

    def spy(read):
        return lambda: (winners_at_each_read.append(len(list(Cache().winners()))), read())[1]

    def spied(path):
        return {name: dataclasses.replace(entry, read=spy(entry.read)) for name, entry in real(path).items()}

    monkeypatch.setattr(checkpoints, "entries", spied)
    cli("tune", "model.safetensors", "--rows", 8, "--exclude", "1.*")
    assert winners_at_each_read == [0, 1]


def test_what_cannot_be_tuned_from_a_checkpoint_is_named_and_stops_nothing(cli):
    weight = pruned().weight.detach()
    state = {"a": weight.to(torch.float8_e4m3fn), "conv": weight.view(8, 8, 3, 3), "d": weight, "e": weight}
    torch.save(state, "model.pt")
    torch.save(nn.Linear(4, 4).state_dict(), "dense.pt")
    ran = cli("tune", "model.pt", "dense.pt", "--rows", 8, "--json", status=1)
    assert [status for _, status in ran.statuses] == ["failed", "skipped", "tuned", "skipped", "skipped"]
    reasons = ["float8_e4m3fn", "from a factory", "", "the same problem as d", "is pruned by 30%"]
    assert all(part in result["reason"] for part, result in zip(reasons, ran.json["results"], strict=True))


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_pickled_code_is_never_run(cli):
    torch.save({"weight": MakesAFolder()}, "model.pt")
    assert "its code is never run" in cli.refuses("tune", "model.pt", "--rows", 8, status=1)
    assert not Path("ran").exists()


@pytest.mark.parametrize("keep", [0, 0.5])
@pytest.mark.parametrize("name", ["model.safetensors", "model.pt", "old.bin", "mask.npz"])
def test_a_damaged_file_gets_one_line_and_the_cache_is_intact(cli, cache_dir, name, keep):
    cli("tune", mask_file(), "--rows", 8)
    before, path = contents(cache_dir), Path(name)
    SAVERS.get(name, lambda *_: mask_file(name=name))(stack(2).state_dict(), path)
    path.write_bytes(path.read_bytes()[: int(keep * path.stat().st_size)])
    assert name in cli.refuses("tune", name, "--rows", 8, status=1)
    assert contents(cache_dir) == before


@pytest.mark.parametrize(
    ("arguments", "message", "status"),
    [
        ("absent.npz", "there is no file 'absent.npz'", 2),
        ("notes.txt", "'notes.txt' is not a supported file", 2),
        ("empty", "holds no checkpoint", 2),
        ("sharded", "names the shard model-0.safetensors, which is missing", 2),
        ("config.json", "not an index of shards", 1),
        ("model.pt --include encoder.*", "names like 'weight'", 1),
        ("model.pt --rows 0", "--rows: input should be greater than 0", 2),
        ("model.pt --rows many", "--rows: expected whole numbers", 2),
        ("model.pt --dtype int8", "--dtype: input should be 'float32'", 2),
        ("model.pt --device tpu", "--device: expected cpu, cuda or cuda:N, found 'tpu'", 2),
        ("model.pt --device cuda:99", "failed weight", 1),
        ("model.pt --algo best", "--algo: input should be", 2),
        ("model.pt --time-budget nan", "--time-budget:", 2),
        ("model.pt --cache-dir notes.txt/cache", "cannot write to the cache", 2),
        ("model.pt --logs notes.txt", "cannot write to the folder for logs", 2),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, message, status):
    torch.save(pruned().state_dict(), "model.pt")
    Path("notes.txt").write_text("notes")
    Path("config.json").write_text("{}")
    Path("empty").mkdir()
    save_shards(pruned().state_dict(), Path("sharded"))
    Path("sharded/model-0.safetensors").unlink()
    assert message in cli.refuses("tune", "--rows", 8, *arguments.split(), status=status)


def test_a_name_cannot_steer_the_terminal(cli):
    save_file({"a\x1b[2J\n[bold]b": pruned().weight.detach()}, "model.safetensors")
    assert cli("tune", "model.safetensors", "--rows", 8).out.startswith(r"tuned a\x1b[2J\n[bold]b (")


def test_a_name_that_the_locale_lacks_does_not_end_the_job(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii", write_through=True))
    cli("tune", mask_file(name="größe.npz"), "--rows", 8)
    assert printed.getvalue().startswith(rb"tuned gr\xf6\xdfe.npz")


def test_help_imports_nothing_heavy():
    code = (
        "import contextlib, sys\n"
        "from sparta_tune.cli.main import main\n"
        "for command in '', 'tune', 'run', 'sweep', 'report', 'show', 'doctor', 'cache', 'cache export':\n"
        "    with contextlib.suppress(SystemExit): main([*command.split(), '--help'])\n"
        "print({'torch', 'numpy', 'distributed', 'matplotlib'} & set(sys.modules))\n"
    )
    output = finish(start("-c", code))
    assert output.count("Usage: sparta-tune") == 9 and output.endswith("set()\n")


def test_a_short_name_is_printed_though_its_reason_holds_those_letters(cli):
    torch.save({"t": pruned().weight.detach()}, "model.pt")
    ran = cli("tune", "model.pt", "--rows", 8, "--time-budget", 0, "--cache-dir", "~nobody-here")
    assert ran.out.startswith("left t (spmm, 8 rows): not tuned")
    torch.save({"m": torch.empty(4, 4, device="meta")}, "model.pt")
    assert cli.refuses("tune", "model.pt", "--rows", 8, status=1).startswith("sparta-tune: failed m: ")
    assert "0 winners" in cli("cache", "list", "--cache-dir", "~nobody-here").out
