"""A folder loads as the model that was saved or is refused, and transformers' own methods keep it right."""

import copy
import gc
import json
import logging
import pickle
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sparta_tune
from sparta_tune import Mask, checkpoints
from tests.model.test_huggingface import IDS as TEXT_IDS
from tests.model.test_huggingface import WINDOW, bert, vit
from tests.model.test_pretrained import AUTO, UP, dense_model, edited, logits
from tests.model.winners import close

pytestmark = pytest.mark.filterwarnings("ignore:.*left .* dense")
STORED = [{"layout": "csr"}, {"layout": "bitmap"}, {"precision": "int8"}]


def rewrite(file, change):
    state = load_file(file)
    change(state)
    save_file(state, file, {"format": "pt"})


@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_moved_bit_is_refused_also_by_the_command(tmp_path, precision):
    def move(state):
        state[UP + "bitmap"][0] = state[UP + "bitmap"][0].roll(1)

    sparta_tune.compress(dense_model("llama"), layout="bitmap", precision=precision).save_pretrained(tmp_path)
    rewrite(tmp_path / "model.safetensors", move)
    with pytest.raises(ValueError, match=UP + "bitmap is damaged"):
        sparta_tune.from_pretrained(AUTO, tmp_path)
    with pytest.raises(ValueError, match=UP + "bitmap is damaged"):
        checkpoints.entries(tmp_path)[UP + "weight"].read()


def test_a_bitmask_that_is_not_two_of_four_is_refused(tmp_path):
    def crowd(state):
        state[UP + "bitmask"][0, 0] = 0b1111
        return state

    with pytest.raises(ValueError, match="two of every four"):
        sparta_tune.from_pretrained(AUTO, edited(tmp_path, "two_of_four", crowd))


@pytest.mark.parametrize("options", STORED)
def test_each_lost_tensor_of_a_layer_is_refused(tmp_path, options):
    sparta_tune.compress(dense_model("gpt2", 0.8), **options).save_pretrained(tmp_path)
    state = load_file(file := tmp_path / "model.safetensors")
    for lost in (name for name in state if "h.1.mlp.c_fc." in name):
        save_file({name: tensor for name, tensor in state.items() if name != lost}, file)
        with pytest.raises(ValueError, match=r"h\.1\.mlp\.c_fc"):
            sparta_tune.from_pretrained(AUTO, tmp_path)


@pytest.mark.parametrize(
    ("lost", "auto_class"),
    [
        ("lm_head.weight", AUTO),
        (UP + "weight", AUTO),
        ("model.norm.weight", transformers.AutoModel),
        ("model.embed_tokens.weight", transformers.AutoModelForSequenceClassification),
    ],
)
def test_no_weight_is_made_up(tmp_path, lost, auto_class):
    dense_model("llama").save_pretrained(tmp_path)
    rewrite(tmp_path / "model.safetensors", lambda state: state.pop(lost))
    with pytest.raises(ValueError, match=f"lacks (model.)?{lost.removeprefix('model.')}"):
        sparta_tune.from_pretrained(auto_class, tmp_path)


@pytest.mark.parametrize("extra", ["bias", "weight_mask", "lora_A.default.weight"])
def test_no_tensor_of_a_layer_goes_unread(tmp_path, extra):
    dense_model("llama").save_pretrained(tmp_path)
    rewrite(tmp_path / "model.safetensors", lambda state: state.update({UP + extra: torch.ones(136, 64)}))
    with pytest.raises(ValueError, match=UP + extra):
        sparta_tune.from_pretrained(AUTO, tmp_path)


def test_a_head_for_another_task_is_new_and_trainable(tmp_path):
    config = bert().config
    saved = transformers.RobertaForSequenceClassification(
        transformers.RobertaConfig(**config.to_diff_dict() | {"model_type": "roberta"})
    )
    saved.save_pretrained(tmp_path)
    for auto_class, head, options in [
        (transformers.AutoModelForTokenClassification, "classifier", {}),
        (transformers.AutoModel, "pooler.dense", {}),
        (type(saved), "classifier.out_proj", {"num_labels": 5, "ignore_mismatched_sizes": True}),
    ]:
        with pytest.warns(UserWarning, match=f"left {head} dense: it is not in the checkpoint"):
            model = sparta_tune.from_pretrained(auto_class, tmp_path, precision="int8", **options)
        model(TEXT_IDS)[-1].square().sum().backward()
        assert model.get_submodule(head).weight.grad.any()


def test_shards_must_be_whole_with_or_without_an_index(tmp_path):
    dense = dense_model("llama")
    dense.save_pretrained(tmp_path, max_shard_size="100KB")
    first, *_, last = sorted(tmp_path.glob("*.safetensors"))
    whole = last.read_bytes()
    rewrite(last, dict.popitem)
    with pytest.raises(ValueError, match="which the index says that it holds"):
        checkpoints.entries(tmp_path)
    last.unlink()
    with pytest.raises(ValueError, match=f"{last.name}, which is missing"):
        checkpoints.entries(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(ValueError, match=r"of the \d shards of model"):
        checkpoints.entries(tmp_path)
    last.write_bytes(whole)
    close(logits(sparta_tune.from_pretrained(AUTO, tmp_path)), logits(dense))
    (tmp_path / "older.safetensors").write_bytes(first.read_bytes())
    with pytest.raises(ValueError, match="no index says which counts"):
        checkpoints.entries(tmp_path)


@pytest.mark.parametrize("place", ["base", "adapter"])
def test_an_adapter_is_not_dropped(tmp_path, place):
    peft = pytest.importorskip("peft")
    dense_model("llama").save_pretrained(tmp_path / "base")
    base = AUTO.from_pretrained(tmp_path / "base")
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / place)
    with pytest.raises(ValueError, match="holds an adapter"):
        sparta_tune.from_pretrained(AUTO, tmp_path / place, config=base.config)
    if place == "adapter":  # as the error advises
        model = peft.PeftModel.from_pretrained(
            sparta_tune.from_pretrained(AUTO, tmp_path / "base"), tmp_path / place
        )
        close(logits(model), logits(adapted))


@pytest.mark.parametrize("text", [None, "", "{}"])
def test_generation_settings_fall_back_as_in_transformers(tmp_path, text):
    dense_model("llama").save_pretrained(tmp_path)
    config, file = tmp_path / "config.json", tmp_path / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_beams": 3}))
    file.unlink() if text is None else file.write_text(text)
    found, expected = sparta_tune.from_pretrained(AUTO, tmp_path), AUTO.from_pretrained(tmp_path)
    assert found.generation_config.to_dict() == expected.generation_config.to_dict()


@pytest.mark.parametrize("options", STORED)
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_initialising_spares_what_was_loaded(tmp_path, options, kind):
    dense_model(kind, 0.8).save_pretrained(tmp_path)
    model = sparta_tune.from_pretrained(AUTO, tmp_path, **options)
    expected = logits(model)
    for same in (model, copy.deepcopy(model)):
        same.init_weights()
        assert torch.equal(logits(same), expected)


@pytest.mark.parametrize(("kind", "options"), [*(("llama", each) for each in STORED), ("gpt2", STORED[-1])])
@pytest.mark.parametrize("tokens", [90, 104])
def test_a_compressed_head_can_be_resized_and_saved(tmp_path, kind, options, tokens):
    model = dense_model(kind, 0.8)
    if kind == "llama":
        sparta_tune.sparsify.prune(model.lm_head, 0.8)
    model = pickle.loads(pickle.dumps(sparta_tune.compress(model, **options)))
    expected = logits(model)[..., :90]
    model.resize_token_embeddings(tokens)
    assert logits(model).shape[-1] == tokens and model.lm_head.weight.requires_grad
    close(logits(model)[..., :90], expected)
    model.save_pretrained(tmp_path)
    close(logits(sparta_tune.from_pretrained(AUTO, tmp_path)), logits(model))


def test_a_compressed_model_is_freed_as_soon_as_it_is_dropped():
    model = sparta_tune.compress(dense_model("llama"), precision="int8")
    gc.disable()
    try:
        alive = weakref.ref(model)
        del model
        assert alive() is None
    finally:
        gc.enable()


def sharp(model):
    for name, weight in model.named_parameters():
        if weight.dim() == 2 and "attention" in name:
            weight.data.normal_(0, 0.3)
    return model


@pytest.mark.parametrize(
    ("make", "x", "length"), [(bert, TEXT_IDS, 8), (vit, torch.arange(768.0).sin().view(1, 3, 16, 16), 5)]
)
def test_each_layers_attention_pattern_is_saved(tmp_path, make, x, length):
    model = sharp(make())
    dense = model(x)[0]
    model = copy.deepcopy(sparta_tune.use_sparse_attention(model, Mask.sliding_window(length, 1)))
    *_, last = (m for m in model.modules() if isinstance(m, sparta_tune.nn.SparseAttention))
    last.set_mask((torch.rand(2, length, length) < 0.5) | torch.eye(length, dtype=torch.bool))
    expected = model(x)[0]
    assert (expected - dense).norm() > 0.01 * dense.norm()
    for folder in ("first", "second"):
        model.save_pretrained(tmp_path / folder, max_shard_size="20KB")
        model = sparta_tune.from_pretrained(transformers.AutoModel, tmp_path / folder)
        close(model(x)[0], expected)
    model.set_attn_implementation("sdpa")
    model.save_pretrained(tmp_path / "off")
    close(sparta_tune.from_pretrained(transformers.AutoModel, tmp_path / "off")(x)[0], dense)


def test_the_pattern_reaches_another_head_and_plain_transformers_reports_it(tmp_path, caplog, monkeypatch):
    model = sparta_tune.use_sparse_attention(sharp(bert()), WINDOW)
    model.save_pretrained(tmp_path)
    classifier = sparta_tune.from_pretrained(transformers.AutoModelForSequenceClassification, tmp_path)
    close(classifier.bert(TEXT_IDS)[0], model(TEXT_IDS)[0])
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    plain = transformers.AutoModel.from_pretrained(tmp_path)
    assert "sparse_attention_is_lost" in caplog.text
    close(sparta_tune.use_sparse_attention(plain, WINDOW)(TEXT_IDS)[0], model(TEXT_IDS)[0])


def test_a_pattern_that_was_not_saved_whole_is_refused(tmp_path):
    def damage(state):
        next(tensor for name, tensor in state.items() if name.startswith("sparse"))[40] ^= 1

    classifier = transformers.BertForSequenceClassification(bert().config)
    sparta_tune.use_sparse_attention(classifier.bert, WINDOW).save_pretrained(tmp_path / "inner")
    classifier.save_pretrained(tmp_path / "outer")
    with pytest.raises(ValueError, match="on the very model that is saved"):
        sparta_tune.from_pretrained(type(classifier), tmp_path / "outer")
    rewrite(tmp_path / "inner" / "model.safetensors", damage)
    with pytest.raises(ValueError, match="is damaged"):
        sparta_tune.from_pretrained(transformers.AutoModel, tmp_path / "inner")
