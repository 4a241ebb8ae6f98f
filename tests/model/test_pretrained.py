"""`from_pretrained`, `save_pretrained` of a compressed model, bitmask checkpoints and LoRA."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import sparta_tune
from sparta_tune.jobs.results import Item
from sparta_tune.jobs.spec import make_job
from sparta_tune.jobs.tasks import items
from sparta_tune.model.binding.survey import Survey
from sparta_tune.model.judging import baseline
from sparta_tune.nn import BitmapLinear, CsrLinear
from tests.model.winners import close, run_sparse, seed, tuned

transformers = pytest.importorskip("transformers")
AUTO = transformers.AutoModelForCausalLM
BITMASK = Path(__file__).with_name("bitmask")
IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6]])
SIZES = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 96}
CONFIGS = {
    "llama": {"intermediate_size": 136, "tie_word_embeddings": False},
    "gpt2": {"n_positions": 32, "bos_token_id": 0, "eos_token_id": 0},
    "mixtral": {"intermediate_size": 32, "num_local_experts": 2, "num_key_value_heads": 2},
}


def dense_model(kind, sparsity=0.5):
    torch.manual_seed(0)
    model = AUTO.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **CONFIGS[kind])).eval()
    for name, weight in model.named_parameters():
        if weight.dim() == 2 and (".layers." in name or ".h." in name):
            weight.data.mul_(torch.rand(weight.shape) > sparsity)
    return model


def logits(model):
    return model(IDS).logits.detach()


def count(model, kind=BitmapLinear):
    return sum(type(module) is kind for module in model.modules())


def assert_same_state(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*left .* dense")
@pytest.mark.parametrize(("kind", "layers"), [("llama", 14), ("gpt2", 8), ("mixtral", 8)])
@pytest.mark.parametrize("precision", [None, "int8"])
def test_loads_as_compress_would_and_saves_exactly(tmp_path, kind, layers, precision):
    dense = dense_model(kind)
    dense.generation_config.max_new_tokens = 3
    dense.save_pretrained(tmp_path / "dense", max_shard_size="40KB")
    model = sparta_tune.from_pretrained(AUTO, tmp_path / "dense", precision=precision)
    assert count(model) == layers + bool(precision) and model.generation_config.max_new_tokens == 3
    close(logits(model), logits(dense), 2e-2 if precision else 2e-5)
    assert_same_state(model, sparta_tune.compress(copy.deepcopy(dense), layout="bitmap", precision=precision))

    model.tie_weights()
    model.save_pretrained(tmp_path / "small", max_shard_size="40KB")
    again = sparta_tune.from_pretrained(AUTO, tmp_path / "small")
    assert_same_state(again, model)
    assert torch.equal(logits(again), logits(model))
    assert (again.lm_head.weight is again.get_input_embeddings().weight) == (kind == "gpt2" and not precision)
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        AUTO.from_pretrained(tmp_path / "small")


def test_reads_csr_layers_a_base_models_torch_file_and_other_dtypes(tmp_path):
    dense = dense_model("gpt2", 0.9)
    sparta_tune.compress(copy.deepcopy(dense)).save_pretrained(tmp_path / "csr")
    model = sparta_tune.from_pretrained(AUTO, tmp_path / "csr")
    assert count(model, CsrLinear) == 8
    close(logits(model), logits(dense))

    dense.config.save_pretrained(tmp_path / "base")
    torch.save(dense.transformer.state_dict(), tmp_path / "base" / "pytorch_model.bin")
    model = sparta_tune.from_pretrained(
        type(dense), tmp_path / "base", dtype="bfloat16", attn_implementation="eager"
    )
    assert count(model) == 8 and {p.dtype for p in model.parameters()} == {torch.bfloat16}
    assert model.config._attn_implementation == "eager"
    close(logits(model).float(), logits(dense), 3e-2)


def test_int8_kernels_run_with_no_precision_given_to_tune(tmp_path, monkeypatch):
    dense_model("gpt2").save_pretrained(tmp_path)
    model = sparta_tune.from_pretrained(AUTO, tmp_path, precision="int8")
    untuned = logits(model)
    assert Survey(model, IDS, None, (), False).weight_bytes > 0.8 * sum(
        tensor.nbytes for tensor in model.state_dict().values()
    )
    seed(model, IDS)
    monkeypatch.setattr(baseline, "cache_bytes", lambda: 1)  # as for a model too large to hold dense
    monkeypatch.setattr(BitmapLinear, "to_linear", None)
    report = sparta_tune.tune(model, IDS)
    assert {(layer.kernel, layer.precision) for layer in report.layers} == {("in_place", "int8")}
    assert report.speedup > 0 and 0 < report.error < 2e-2
    close(run_sparse(model, IDS, kernels=9).logits, untuned, 2e-2)


@pytest.mark.parametrize("name", ["unstructured", "two_of_four", "two_of_four_int8", "two_of_four_float8"])
def test_reads_what_compressed_tensors_wrote(name):
    model, expected = (
        sparta_tune.from_pretrained(AUTO, BITMASK / name),
        load_file(BITMASK / name / "expected.safetensors"),
    )
    assert count(model) == 7 and not hasattr(model.config, "quantization_config")
    for key, weight in expected.items():
        layer = model.get_submodule(key.removesuffix(".weight"))
        found = (layer.to_linear() if isinstance(layer, BitmapLinear) else layer).weight
        rounding = 0 if weight.dtype is found.dtype else 5e-3  # compressed-tensors dequantises to float16
        torch.testing.assert_close(found.float(), weight.float(), rtol=rounding, atol=0)


def edited(folder, name, edit):
    shutil.copytree(BITMASK / name, folder, dirs_exist_ok=True)
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def test_reads_the_keys_of_earlier_versions(tmp_path):
    renamed = edited(
        tmp_path,
        "unstructured",
        lambda state: {k.replace("_proj.", "_proj.weight."): t for k, t in state.items()},
    )
    assert_same_state(
        *(sparta_tune.from_pretrained(AUTO, folder) for folder in (renamed, BITMASK / "unstructured"))
    )


def test_scales_beside_weights_that_were_never_rounded_are_ignored(tmp_path):
    scales = {
        UP + "weight_scale": torch.full((44, 1), 0.01),
        "lm_head.weight_scale": torch.full((24, 1), 0.01),
    }
    folders = edited(tmp_path, "unstructured", lambda state: state | scales), BITMASK / "unstructured"
    assert_same_state(*(sparta_tune.from_pretrained(AUTO, folder) for folder in folders))


def test_weights_that_transformers_reorders_are_loaded_and_saved(tmp_path, monkeypatch):
    from transformers import conversion_mapping, core_model_loading

    reorder = core_model_loading.WeightConverter(
        r"self_attn\.wq\.", "self_attn.q_proj.", [core_model_loading.PermuteForRope()]
    )
    monkeypatch.setattr(
        conversion_mapping,
        "get_checkpoint_conversion_mapping",
        lambda name: {"llama": [copy.deepcopy(reorder)], "legacy": []}.get(name),
    )
    dense = dense_model("llama")
    dense.save_pretrained(tmp_path / "dense")
    assert "model.layers.0.self_attn.wq.weight" in load_file(tmp_path / "dense" / "model.safetensors")
    model = sparta_tune.from_pretrained(AUTO, tmp_path / "dense")
    assert_same_state(model, sparta_tune.compress(dense, layout="bitmap"))
    model.save_pretrained(tmp_path / "small")
    assert_same_state(sparta_tune.from_pretrained(AUTO, tmp_path / "small"), model)


UP = "model.layers.0.mlp.up_proj."


def changed(key, change):
    return lambda state: state | {UP + key: change(state.get(UP + key)).contiguous()}


def without(*keys):
    return lambda state: {name: tensor for name, tensor in state.items() if name.removeprefix(UP) not in keys}


@pytest.mark.parametrize(
    ("name", "edit", "key"),
    [
        ("unstructured", changed("compressed", lambda t: t[1:]), "compressed"),
        ("unstructured", changed("bitmask", lambda t: t[:, 1:]), "bitmask"),
        ("unstructured", changed("row_offsets", lambda t: t + 1), "row_offsets"),
        ("unstructured", changed("shape", lambda t: t[:1]), "shape"),
        ("unstructured", changed("shape", lambda t: t << 20), "weight has shape"),
        ("unstructured", without("bitmask"), "bitmask"),
        ("two_of_four", without("bitmask", "shape"), "compressed"),
        ("two_of_four_int8", without("weight_scale"), "compressed is torch.int8"),
        ("two_of_four_int8", changed("weight_scale", lambda t: t[1:]), "weight_scale"),
        ("two_of_four_int8", changed("weight_zero_point", lambda t: torch.ones(44, 1)), "weight_zero_point"),
        ("two_of_four_int8", changed("weight_packed", lambda t: torch.ones(44, 4).int()), "weight_packed"),
    ],
)
def test_a_damaged_or_unknown_layout_is_named(tmp_path, name, edit, key):
    with pytest.raises(ValueError, match=UP + key):
        sparta_tune.from_pretrained(AUTO, edited(tmp_path, name, edit))


def test_refuses_other_formats_and_arguments(tmp_path):
    config = json.loads((edited(tmp_path, "two_of_four", dict) / "config.json").read_text())
    config["quantization_config"]["sparsity_config"]["format"] = "marlin-24"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="stored as 'marlin-24'"):
        sparta_tune.from_pretrained(AUTO, tmp_path)
    config["quantization_config"]["transform_config"] = {"config_groups": {"r": {"type": "hadamard"}}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="has a transform_config"):
        sparta_tune.from_pretrained(AUTO, tmp_path)
    with pytest.raises(ValueError, match="does not take device_map"):
        sparta_tune.from_pretrained(AUTO, tmp_path, device_map="auto")
    with pytest.raises(FileNotFoundError, match="no folder"):
        sparta_tune.from_pretrained(AUTO, tmp_path / "missing")


@pytest.mark.parametrize("precision", [None, "int8"])
def test_the_command_poses_the_problems_of_the_loaded_model(tmp_path, precision):
    folder = BITMASK / "two_of_four"
    model = sparta_tune.from_pretrained(AUTO, folder, precision=precision)
    model.save_pretrained(tmp_path)
    wanted = {task.problem for task in Survey(model, IDS, None, (), False).tasks}
    assert len(wanted) == 7 + bool(precision)
    for task in ({"files": [str(folder)], "precision": precision}, {"files": [str(tmp_path)]}):
        job = make_job({"task": [task | {"rows": [8]}]}, tmp_path)
        assert {item.problem for item in items(job, tmp_path) if isinstance(item, Item)} == wanted


@pytest.mark.parametrize("precision", [None, "int8"])
def test_lora_learns_on_a_compressed_base_as_on_a_dense_one(precision):
    peft = pytest.importorskip("peft")
    dense, grads = dense_model("llama"), []
    small = sparta_tune.compress(copy.deepcopy(dense), layout="bitmap", precision=precision)
    for base in (dense, small):
        torch.manual_seed(0)
        model = peft.get_peft_model(
            base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        )
        if base is small:
            tuned(model, IDS)
        loss = (run_sparse(model, IDS, labels=IDS) if base is small else model(IDS, labels=IDS)).loss
        grads.append(
            torch.cat(
                [
                    g.flatten()
                    for g in torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
                ]
            )
        )
    assert (grads[1] - grads[0]).norm() < (3e-2 if precision else 1e-5) * grads[0].norm()


def test_an_int8_layer_that_peft_would_train_is_refused():
    peft, model = pytest.importorskip("peft"), sparta_tune.compress(dense_model("llama"), precision="int8")
    with pytest.raises(RuntimeError, match="floating point"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
