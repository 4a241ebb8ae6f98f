"""Whole modules through `tune`, checked against masked dense. For the emulated GPU and a real one."""

import copy
import tempfile
from unittest import mock

import pytest
import torch
from torch.nn.functional import gelu, linear, scaled_dot_product_attention

import sparta_tune
from sparta_tune import Mask
from tests.graph.text_models import text_model, with_dead_parts

DTYPE = torch.float16


def assert_close(found, expected):
    assert found.dtype is DTYPE
    assert (found.double() - expected).norm() <= 5e-3 * expected.norm()


def pruned_linear(device, size):
    layer = torch.nn.Linear(size, size + 16, device=device, dtype=DTYPE)
    keep = Mask.from_blocks(torch.rand(size // 16 + 1, size // 16) < 0.3, 16).to_dense(device)
    with torch.no_grad():
        layer.weight.mul_(keep)
    return layer, keep


def check_module(module, inputs, reference, **options):
    """Tunes both passes, then compares the result and the inputs' gradients. Returns the report."""
    report = sparta_tune.tune(module, inputs, backward=True, **options)
    assert report.trials
    inputs = [t.requires_grad_() for t in inputs]
    wide = [t.detach().double().requires_grad_() for t in inputs]
    found, expected = module(*inputs), reference(*wide)
    assert_close(found, expected)
    grad = torch.randn_like(found)
    pairs = torch.autograd.grad(found, inputs, grad), torch.autograd.grad(expected, wide, grad.double())
    for ours, theirs in zip(*pairs, strict=True):
        assert_close(ours, theirs)
    return report


def linear_layer(device, size, **options):
    layer, keep = pruned_linear(device, size)
    untuned, x = copy.deepcopy(layer), torch.randn(size, size, device=device, dtype=DTYPE)
    report = check_module(
        layer, [x], lambda x: linear(x, layer.weight.double(), layer.bias.double()), **options
    )

    layer(x).square().mean().backward()
    assert_close(
        layer.weight.grad, torch.autograd.grad(untuned(x).square().mean(), untuned.weight)[0].double() * keep
    )
    with torch.no_grad():
        layer.weight.mul_(-2)
        assert_close(layer(x), linear(x.double(), layer.weight.double(), layer.bias.double()))
        assert_close(copy.deepcopy(layer)(x), layer(x).double())
    assert sparta_tune.load(untuned, x, strict=True).layers[0].kernel == report.layers[0].kernel
    return report


def attention(device, size, **options):
    mask = Mask.sliding_window(size, 9)
    inputs = [torch.randn(1, 2, size, 16, device=device, dtype=DTYPE) for _ in range(3)]
    module, keep = sparta_tune.nn.SparseAttention(mask), mask.to_dense(device)
    return check_module(module, inputs, lambda *qkv: scaled_dot_product_attention(*qkv, keep), **options)


def softmax(device, size, **options):
    mask = Mask.sliding_window(size, 9)
    module, keep = sparta_tune.nn.SparseSoftmax(torch.nn.Softmax(-1), mask), mask.to_dense(device)
    inputs = [torch.randn(2, size, size, device=device, dtype=DTYPE)]
    return check_module(module, inputs, lambda x: x.masked_fill(~keep, -torch.inf).softmax(-1), **options)


def matmul(device, size, **options):
    mask = Mask.sliding_window(size, 9)
    module, keep = sparta_tune.nn.SparseMatMul(a_mask=mask), mask.to_dense(device)
    inputs = [torch.randn(2, size, width, device=device, dtype=DTYPE) for width in (size, 24)]
    return check_module(module, inputs, lambda a, b: (a * keep) @ b, **options)


ALL = [linear_layer, attention, softmax, matmul]


def pruned_mlp(device, dtype):
    layers = [torch.nn.Linear(ins, outs, device=device, dtype=dtype) for ins, outs in [(48, 64), (64, 48)]]
    for layer in layers:
        layer.weight.detach().mul_(torch.rand_like(layer.weight) < 0.1)
    model = torch.nn.Sequential(layers[0], torch.nn.GELU(), layers[1]).eval()
    x = torch.randn(2, 5, 48, device=device, dtype=dtype)
    return model, x, copy.deepcopy(model).double()(x.double())


@torch.no_grad()
def in_bfloat16(device, **options):
    model, x, expected = pruned_mlp(device, torch.float32)
    report = sparta_tune.tune(model, x, precision="bfloat16", **options)
    assert model(x).dtype is torch.float32
    assert (model(x) - expected).norm() < 1e-2 * expected.norm()
    return report


@torch.no_grad()
def fused(device, **options):
    model, x, expected = pruned_mlp(device, DTYPE)
    report = sparta_tune.tune(model, x, fuse=True, **options)
    assert_close(model(x), expected)
    model[0].bias.add_(1)
    assert_close(model(x), linear(gelu(model[0](x)), model[2].weight, model[2].bias).double())
    return report


@torch.no_grad()
def bitmap_llama(device, precision=None, **options):
    """A compressed Llama, tuned on one token, gives dense's logits for a prompt and for each later token."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 144, "num_hidden_layers": 1, "num_attention_heads": 2}
    dense = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).to(device, DTYPE)
    for layer in dense.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.mul_(torch.rand_like(layer.weight) < 0.5)
    if precision:
        with tempfile.TemporaryDirectory() as folder:
            dense.save_pretrained(folder)
            auto = transformers.AutoModelForCausalLM
            model = sparta_tune.from_pretrained(auto, folder, precision=precision).to(device)
    else:
        model = sparta_tune.compress(copy.deepcopy(dense).eval(), layout="smallest")
    prompt = torch.randint(3, 50, (1, 20), device=device)
    report = sparta_tune.tune(model, prompt[:, :1], **options)
    found = model.generate(prompt, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    expected = dense(found.sequences[:, :-1]).logits[0, 19:].float()
    assert (torch.cat(found.logits) - expected).norm() < (0.03 if precision else 0.005) * expected.norm()
    return report


def int8_llama(device, **options):
    return bitmap_llama(device, "int8", **options)


def dead_heads(device, **options):
    model = with_dead_parts(text_model("bert", sparsity=0)).to(device)
    inputs = {"input_ids": torch.randint(3, 99, (3, 9), device=device)}
    inputs["attention_mask"] = (inputs["input_ids"] > 20).long()
    with torch.no_grad(), mock.patch("sparta_tune.model.fusion.fusing._SLOWER", torch.inf):
        expected = model(**inputs).logits
        report = sparta_tune.tune(model, inputs, fuse=True, **options)
        torch.testing.assert_close(model(**inputs).logits, expected, rtol=1e-2, atol=1e-2)
    assert model.forward.last.towers[0].is_smaller
    return report


MODELS = [in_bfloat16, fused, dead_heads, bitmap_llama, int8_llama]
