"""Folders as transformers reads them, compressed checkpoints, and files that claim more than they hold."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

import sparta_tune
from sparta_tune import Mask
from sparta_tune.checkpoints import entries
from tests.cli.test_tune_files import SAVERS, kernels
from tests.tuning.helpers import WIDTH, inputs, pruned

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
CONFIG = transformers.BertConfig(vocab_size=8, max_position_embeddings=8, **SIZES)


def write(path):
    """Another model's weights, as one file or as an index with its shards."""
    state = transformers.BertModel(CONFIG).state_dict()
    save = save_file if "safetensors" in path.name else torch.save
    if ".index." not in path.name:
        return save(state, path)
    stem, suffix, _, *variant, _ = path.name.split(".")
    name = ".".join([stem, *variant])
    shards = {key: f"{name}-0000{index % 2 + 1}-of-00002.{suffix}" for index, key in enumerate(state)}
    for shard in set(shards.values()):
        save({key: value for key, value in state.items() if shards[key] == shard}, path.with_name(shard))
    path.write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def folder_of(parent, names, **config):
    folder = parent / "model [v1]"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG.to_dict() | config))
    for name in [*names.split(), "consolidated.safetensors", "optimizer.pt", "training_args.bin"]:
        write(folder / name)
    return folder


def assert_reads_as_transformers(folder, **options):
    expected = transformers.BertModel.from_pretrained(folder, **options).state_dict()
    found = {name: entry.read() for name, entry in entries(folder).items() if entry.ndim > 1}
    torch.testing.assert_close(found, {name: w for name, w in expected.items() if w.dim() == 2})


@pytest.mark.parametrize(
    ("names", "variant"),
    [
        ("model.safetensors model.safetensors.index.json pytorch_model.bin model.zz.safetensors", None),
        ("model.safetensors.index.json pytorch_model.bin model.safetensors.index.fp16.json", None),
        ("pytorch_model.bin pytorch_model.bin.index.json model.fp16.safetensors pytorch_model.z.bin", None),
        ("pytorch_model.bin.index.json adapter_model.safetensors", None),
        ("model.fp16.safetensors pytorch_model.fp16.bin", "fp16"),
        ("model.safetensors.index.fp16.json", "fp16"),
        ("pytorch_model.bin.index.fp16.json", "fp16"),
    ],
)
def test_precedence_in_a_folder(tmp_path, names, variant):
    assert_reads_as_transformers(folder_of(tmp_path, names), variant=variant)


def test_weights_that_the_config_names(tmp_path):
    named = {"transformers_weights": "consolidated.safetensors"}
    assert_reads_as_transformers(folder_of(tmp_path, "model.safetensors", **named))


def test_a_snapshot_of_links_to_blobs(tmp_path):
    folder = folder_of(tmp_path, "model.safetensors.index.json")
    for index, file in enumerate(list(folder.iterdir())):
        file.rename(tmp_path / f"blob{index}")
        file.symlink_to(f"../blob{index}")
    assert_reads_as_transformers(folder)


def test_an_adapters_folder_stands_for_its_base(tmp_path):
    base, adapter = folder_of(tmp_path, "model.safetensors"), tmp_path / "adapter"
    adapter.mkdir()
    save_file({"lora_A": torch.eye(8)}, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    assert entries(adapter).keys() == entries(base).keys()
    base.rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="holds an adapter: give the folder of its base"):
        entries(adapter)


def test_several_variants_need_a_choice(cli, tmp_path):
    folder = folder_of(tmp_path, "model.fp16.safetensors model.safetensors.index.bf16.json")
    line = cli.refuses("tune", folder, "--rows", 8)
    assert "one of model.fp16.safetensors, model.safetensors.index.bf16.json" in line


@pytest.mark.parametrize("name", ["model.safetensors", "sharded", "nested.ckpt"])
def test_a_compressed_checkpoint(cli, name):
    """A compressed `Conv1D` is `(out, in)` like any other, so `--transposed` is for the plain one alone."""
    first, last = Conv1D(WIDTH, WIDTH), Conv1D(17, WIDTH)
    first.weight.data, last.weight.data = pruned(1).weight.data, pruned(2, outs=17).weight.data.T.contiguous()
    model = nn.Sequential(sparta_tune.compress(pruned()), sparta_tune.compress(first), last).bfloat16()
    SAVERS[name](model.state_dict(), Path(name))
    ran = cli("tune", name, "--rows", 8, "--transposed", "--json")
    assert [status for _, status in ran.statuses] == ["tuned"] * 3
    assert kernels(model, inputs().bfloat16()) == ["good"] * 3


def test_a_damaged_compressed_layer_is_named(cli):
    state = sparta_tune.compress(pruned()).state_dict()
    state["col_indices"][0] = WIDTH
    save_file(state, "model.safetensors")
    assert "failed weight: col_indices runs" in cli.refuses(
        "tune", "model.safetensors", "--rows", 8, status=1
    )


def test_pruned_weights_with_no_kernel_are_listed(cli):
    weight = pruned().weight.detach()
    save_file({"experts": torch.stack([weight] * 2), "int8": weight.sign().char()}, "model.safetensors")
    reasons = [
        result["reason"] for result in cli("tune", "model.safetensors", "--rows", 8, "--json").json["results"]
    ]
    assert reasons == ["no kernel takes a weight of 3 axes", "its weights are quantised"]


def test_tiny_files_with_huge_shapes_are_not_tuned(cli):
    side, one = 2**27, torch.ones(1)
    compressed = sparta_tune.nn.CsrLinear(torch.eye(2).to_sparse()).state_dict()
    compressed["header"][2] = side
    sparse = torch.sparse_coo_tensor([[0], [0]], one, (side, side), check_invariants=True)
    torch.save({"repeated": torch.eye(2)[0, :1].expand(side, side), "sparse": sparse}, "model.pt")
    save_file(
        compressed | {"w_orig": torch.ones(side, 0), "w_mask": torch.ones(side, 0)}, "model.safetensors"
    )
    Mask.from_coo([0], [0], (100_000, 2 * 10**9)).save("wide.mtx")
    ran = cli("tune", "model.pt", "model.safetensors", "wide.mtx", "--rows", 8, "--transposed", "--json")
    assert ran.statuses == [(name, "skipped") for name in ("repeated", "sparse", "w", "weight", "wide.mtx")]
    assert all(str(side) in x["reason"] or "2000000000" in x["reason"] for x in ran.json["results"])
