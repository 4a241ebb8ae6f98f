"""Small configurations of real architectures."""

import copy
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

import sparta_tune
from sparta_tune import Mask
from sparta_tune.nn import CsrLinear, SparseLinear
from tests.model.winners import close, pruned, run_sparse, tuned, with_twin

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
IDS = torch.randint(2, 50, (4, 8), generator=torch.Generator().manual_seed(1))
TEXT = {"input_ids": IDS, "attention_mask": (torch.arange(8) < torch.tensor([[8], [3], [5], [8]])).long()}
WINDOW = Mask.sliding_window(8, 2)


def bert(**options):
    return transformers.BertModel(transformers.BertConfig(vocab_size=50, **SIZES, **options)).eval()


def vit():
    return transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=8, **SIZES)).eval()


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=1
    )
    return transformers.GPT2LMHeadModel(config).eval()


def t5():
    config = transformers.T5Config(vocab_size=50, d_model=32, d_kv=16, d_ff=48, num_layers=1, num_heads=2)
    config.decoder_start_token_id = 0
    return transformers.T5ForConditionalGeneration(config).eval()


def generate(model):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0, "do_sample": False}
    return model.generate(IDS, **options, output_logits=True, return_dict_in_generate=True).logits


@pytest.mark.parametrize("is_given", [False, True])
def test_a_square_conv1d_is_not_transposed(is_given):
    layer, keep, x = (
        Conv1D(24, 24),
        (torch.rand(24, 24) < 0.4).triu(),
        torch.randn(2, 4, 24, requires_grad=True),
    )
    layer.weight.data = torch.randn(24, 24) * (1 if is_given else keep)
    expected = x @ (layer.weight * keep) + layer.bias
    close(SparseLinear(layer, weight_mask=keep)(x), expected)
    leaves = [x, layer.weight]
    grads = torch.autograd.grad(expected.square().sum(), leaves)
    for family in ("dense", None):
        tuned(layer, x, masks={"": keep} if is_given else None, backward=True, family=family)
        with torch.no_grad():
            close(copy.deepcopy(layer)(x=x), expected)
        close(torch.autograd.grad(layer(x).square().sum(), leaves), grads, 1e-4)
    close(run_sparse(layer, x), expected)
    close(run_sparse(sparta_tune.compress(layer), x), expected)


@pytest.mark.parametrize(
    ("make", "inputs"), [(bert, TEXT), (vit, {"pixel_values": torch.ones(4, 3, 16, 16)})]
)
def test_encoders(make, inputs):
    model = make()
    sparta_tune.sparsify.prune(model, 0.9)
    twin = copy.deepcopy(model)
    tuned(model, transformers.BatchEncoding(inputs))
    close(run_sparse(model, **inputs, kernels=13).to_tuple(), twin(**inputs).to_tuple())


@pytest.mark.parametrize("make", [gpt2, t5])
def test_generate_tunes_prefill_and_decoding_with_masks_over_non_zeros(make):
    model, twin = with_twin(make())
    masks = sparta_tune.sparsify.prune(twin, 0.9)
    report = tuned(model, generate, masks=masks)
    assert {layer.rows for layer in report.layers} == {4, 32}
    close(run_sparse(generate, model), generate(twin), 1e-4)


@pytest.mark.parametrize(("make", "left"), [(gpt2, {"lm_head"}), (t5, {"lm_head", "wo"})])
def test_a_compressed_checkpoint_loads_into_a_fresh_model(make, left, tmp_path):
    model = pruned(make())
    expected = generate(model)
    sparta_tune.compress(model)
    dense = [name for name, m in model.named_modules() if isinstance(m, torch.nn.Linear | Conv1D)]
    assert {name.rpartition(".")[2] for name in dense} == left
    model.save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    fresh = sparta_tune.compress(make(), like=state)
    assert not fresh.load_state_dict(state, strict=False).unexpected_keys
    assert any(isinstance(module, CsrLinear) for module in fresh.modules())
    close(generate(fresh), expected, 1e-4)


def windowed(model):
    keep = WINDOW.to_dense() & TEXT["attention_mask"].bool()[:, None, None]
    return model(IDS, attention_mask=keep).last_hidden_state


def test_sparse_attention_respects_the_pattern_and_padding():
    model, twin = with_twin(bert())
    expected = windowed(twin)
    assert sparta_tune.use_sparse_attention(model, WINDOW) is model
    assert list(model.state_dict()) == list(twin.state_dict())
    close(model(**TEXT).last_hidden_state, expected)
    assert [layer.op for layer in tuned(model, TEXT).layers] == ["attention"] * 2
    close(run_sparse(pickle.loads(pickle.dumps(model)), **TEXT, kernels=2).last_hidden_state, expected)
    close(model(IDS[:1]).last_hidden_state, expected[:1])
    with pytest.raises(ValueError, match="needs 8 queries"):
        model(IDS[:, :7])
    model.set_attn_implementation("sdpa")
    close(model(**TEXT).last_hidden_state, twin(**TEXT).last_hidden_state)


def test_sparse_attention_keeps_dropout_and_spares_a_model_that_shares_the_config():
    model, twin = with_twin(bert(attention_probs_dropout_prob=0.5).train())
    sibling = transformers.BertModel(model.config).eval()
    before = sibling(**TEXT).last_hidden_state
    sparta_tune.use_sparse_attention(model, WINDOW)
    close(sibling(**TEXT).last_hidden_state, before)
    torch.manual_seed(1)
    found = model(**TEXT).last_hidden_state
    torch.manual_seed(1)
    close(found, windowed(twin))


def tiny(name, **options):
    cls = getattr(transformers, name)
    return lambda: cls(cls.config_class(**SIZES | options))


def clip():
    parts = {"text_config": SIZES | WORDS, "vision_config": SIZES | PATCHES}
    return transformers.CLIPModel(transformers.CLIPConfig(**parts))


class NeedsOtherInputs(transformers.CLIPPreTrainedModel):
    def __init__(self):
        super().__init__((inner := clip()).config)
        self.inner = inner

    def forward(self, captions):
        return self.inner.get_text_features(captions)


WORDS = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
PATCHES = {"image_size": 16, "patch_size": 8}


@pytest.mark.parametrize(
    ("make", "mask", "message"),
    [
        (gpt2, WINDOW, "takes an encoder"),
        (t5, WINDOW, "T5"),
        (bert, torch.zeros(8, 8), "from_additive"),
        (bert, torch.ones(3, 8, 8) > 0, "the mask has 3 heads, and its attention has 2"),
        (tiny("CLIPTextModel", **WORDS), WINDOW, "CLIPTextModel: .* causal"),
        (clip, WINDOW, "CLIPModel: .* causal"),
        (NeedsOtherInputs, WINDOW, "NeedsOtherInputs: "),
        (tiny("LayoutLMModel", **WORDS), WINDOW, r"LayoutLMModel: .* \(batch, length\)"),
        (tiny("ModernBertModel", **WORDS), WINDOW, "windowed"),
        (tiny("BeitModel", **PATCHES, use_relative_position_bias=True), WINDOW, "BeitModel"),
        (lambda: transformers.SegformerModel(transformers.SegformerConfig()), WINDOW, "several lengths"),
    ],
)
def test_sparse_attention_refuses_and_changes_nothing(make, mask, message):
    def state():
        configs = [getattr(module, "config", model.config) for module in model.modules()]
        modes = [(name, module.training) for name, module in model.named_modules()]
        return [config._attn_implementation for config in configs], modes, torch.get_rng_state().tolist()

    model = make().train()
    next(model.children()).eval()
    before = state()
    with pytest.raises(ValueError, match=message):
        sparta_tune.use_sparse_attention(model, mask)
    assert state() == before


@pytest.mark.parametrize("name", ["CLIPVisionModel", "BeitModel", "Dinov2Model"])
def test_sparse_attention_serves_image_encoders(name):
    model, twin = with_twin(tiny(name, **PATCHES)().eval())
    pixels = torch.randn(2, 3, 16, 16)
    sparta_tune.use_sparse_attention(model, torch.ones(5, 5) > 0)
    close(model(pixels).last_hidden_state, twin(pixels).last_hidden_state)
    sparta_tune.use_sparse_attention(model, torch.eye(5) > 0)
    assert not torch.equal(model(pixels).last_hidden_state, twin(pixels).last_hidden_state)
