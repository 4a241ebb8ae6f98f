"""Pickles, winners and checkpoints of the release that wrote format 2 give its results."""

import pickle
import warnings

import pytest
import torch
from safetensors.torch import load_file

import sparta_tune
from sparta_tune.nn import BitmapLinear
from tests.graph.bound import run_fused
from tests.model.winners import close, launches
from tests.released import cases
from tests.released.write import FORMAT2, unpacked


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpacked(FORMAT2, tmp_path_factory.mktemp("format2"))


def check(model, name, facts):
    backward = len(facts["expected"]) > 1
    with launches() as counts:
        found = cases.results(model, facts["inputs"], backward)
    close(found, facts["expected"], 3e-2 if "int8" in name else 2e-5)
    if cases.FORMAT2_CASES[name]().regions:
        run_fused(model, *facts["inputs"], regions=1)
    else:
        assert dict(counts) == facts["launches"]


@pytest.mark.parametrize("name", cases.FORMAT2_CASES)
def test_a_pickled_model(name, stored, released_machine):
    facts = torch.load(stored / f"{name}.facts.pt")
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = torch.load(stored / f"{name}.pt", weights_only=False)
    check(model, name, facts)
    check(pickle.loads(pickle.dumps(model)), name, facts)


@pytest.mark.parametrize("name", cases.FORMAT2_CASES)
def test_a_new_model_takes_the_checkpoint_and_the_bundles_winners(name, stored, released_machine, cli):
    facts, case = torch.load(stored / f"{name}.facts.pt"), cases.build(name)
    case.model.load_state_dict(facts["state"])
    cli("cache", "import", FORMAT2 / "bundle.zip")
    sparta_tune.load(case.model, facts["inputs"], strict=True, fuse=bool(case.regions), **case.options)
    check(case.model, name, facts)


@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_compressed_language_model(precision, stored):
    from transformers import AutoModelForCausalLM

    folder, facts = stored / f"gpt2_{precision}", load_file(stored / f"gpt2_{precision}.safetensors")
    model = sparta_tune.from_pretrained(AutoModelForCausalLM, folder)
    alike = sparta_tune.compress(
        cases.language_model(), like=(state := load_file(folder / "model.safetensors"))
    )
    assert not alike.load_state_dict(state, strict=False).unexpected_keys
    for each in (model, alike):
        assert sum(isinstance(module, BitmapLinear) for module in each.modules()) == (5 if precision else 2)
        close(each(facts["ids"]).logits, facts["logits"])


@pytest.mark.parametrize("name", ["bitmap", "bitmap_int8"])
def test_a_flipped_bit_of_a_first_bitmap_is_refused_and_a_last_value_of_zero_is_not(name, stored):
    state, layer = torch.load(stored / f"{name}.facts.pt")["state"], cases.build(name).model
    layer.load_state_dict(state | {"weight": state["weight"].index_fill(0, torch.tensor(layer.nnz - 1), 0)})
    for bit in range(8):
        bits = state["bitmap"].clone()
        bits[2, 1] ^= 1 << bit
        with pytest.raises(RuntimeError, match="bitmap"):
            layer.load_state_dict(state | {"bitmap": bits})
