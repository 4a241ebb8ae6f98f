"""The models that `write.py` stored, and the machine that their winners are for. Only public names are used.

A change here needs the files written again, by the release that they stand for.
"""

import contextlib
import platform
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch import nn
from torch.ao.pruning import WeightNormSparsifier
from torch.nn.utils import prune

import sparta_tune
from sparta_tune import Mask, sparsify
from sparta_tune import nn as sparse

RUNS_AVX2 = platform.system() == "Linux" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@contextlib.contextmanager
def the_released_machine():
    """Torch describes a CPU with two threads, AVX2 and nothing newer."""
    older = ("sse", "ssse3", "avx2", "fma3", "f16c")
    facts = {
        name: value and (name == "avx" or name.startswith(older)) if isinstance(value, bool) else value
        for name, value in torch.cpu.get_capabilities().items()
    }
    facts |= {"cpu_name": "Any x86-64 with AVX2", "l1d_cache_size": 32 << 10, "l2_cache_size": 512 << 10}
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with (
            mock.patch("torch.cpu.get_capabilities", lambda: facts),
            mock.patch.dict("os.environ", ATEN_CPU_CAPABILITY="avx2"),  # for the worker
            mock.patch("torch.backends.cpu.get_cpu_capability", lambda: "AVX2"),
        ):
            yield
    finally:
        torch.set_num_threads(threads)


@dataclass
class Case:
    model: nn.Module
    shapes: list
    family: str | None = None
    options: dict = field(default_factory=dict)
    """For `tune` and `load`."""
    dtype: torch.dtype = torch.float32
    regions: str | None = None
    """The family that its fused regions run, where it serves. None if the model is not fused."""


def keep(*shape, share=5):
    """One entry in `share`, by arithmetic, so that no random generator has to stay as it is."""
    index = torch.arange(torch.Size(shape).numel())
    return ((index * index * 7919 + index * 104729) % 1009 % share == 0).view(shape)


def blocks(rows, columns):
    return keep(rows // 8, columns // 8, share=2).repeat_interleave(8, 0).repeat_interleave(8, 1)


def pruned(module, pattern=keep):
    with torch.no_grad():
        for name, weight in module.named_parameters():
            if weight.dim() > 1 and name.endswith("weight"):
                weight.copy_((weight + weight.eq(0)) * pattern(*weight.shape))
    return module


def linear():
    return nn.Linear(24, 40)


def hooked():
    with torch.no_grad():
        return prune.custom_from_mask(linear(), "weight", keep(40, 24))


def parametrized():
    model = nn.Sequential(linear())
    WeightNormSparsifier(0.8, (1, 1), 1).prepare(model, [{"tensor_fqn": "0.weight"}])
    model[0].parametrizations.weight[0].mask.copy_(keep(40, 24))
    return model


def conv1d():
    from transformers.pytorch_utils import Conv1D

    return Conv1D(40, 24)


def conv2d():
    return nn.Conv2d(8, 16, 3, padding=1)


def filters(outs, *others):
    return keep(1, *others).expand(outs, *others)


def encoder_layer():
    return pruned(nn.TransformerEncoderLayer(24, 2, 40, dropout=0, batch_first=True))


def encoder_attention():
    """The one module of ours in a Hugging Face encoder. The rest would tie the file to a transformers."""
    from transformers import BertConfig, BertModel

    config = BertConfig(
        vocab_size=8, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    model = sparta_tune.use_sparse_attention(BertModel(config), Mask.sliding_window(32, 8))
    return model.encoder.layer[0].attention.self.sparse_attention


def signal():
    """Its pattern depends on the values, so they are fixed."""
    layer = linear()
    layer.weight.data = (torch.arange(960.0).view(40, 24) ** 2 * 7919 % 1009) / 1009 - 0.5
    sparsifier = sparsify.SignalSparsity(sparsify.Algo.DCT, sst_top_k_element=3, dst_top_k_element=2)
    return sparse.SignalLinear(layer, sparsifier)


X, IMAGE, QKV = [(8, 24)], [(4, 8, 6, 6)], [(4, 2, 32, 8)] * 3
TRAINS = {"backward": True}
CASES = {
    "linear": lambda: Case(pruned(linear()), X, "unstructured", TRAINS),
    "linear_given_mask": lambda: Case(linear(), X, None, {"masks": {"": keep(40, 24)}} | TRAINS),
    "linear_bfloat16": lambda: Case(pruned(linear()), X, dtype=torch.bfloat16),
    "linear_block": lambda: Case(pruned(linear(), blocks), X, "block"),
    "linear_bitmap": lambda: Case(pruned(linear(), lambda *s: keep(*s, share=2)), [(1, 24)], "bitmap"),
    "linear_few_rows": lambda: Case(pruned(linear()), [(2, 24)], "few_rows"),
    "linear_patterns": lambda: Case(pruned(linear(), lambda *s: keep(*s, share=2)), [(32, 24)], "patterns"),
    "linear_compact": lambda: Case(pruned(nn.Linear(24, 16), filters), X, "compact"),
    "linear_dense_winner": lambda: Case(pruned(nn.Linear(24, 17, bias=False)), X, "dense"),
    "torch_prune": lambda: Case(hooked(), X, None, TRAINS),
    "torch_ao": lambda: Case(parametrized(), X, None, TRAINS),
    "conv1d": lambda: Case(pruned(conv1d()), X, None, TRAINS),
    "conv1d_given_mask": lambda: Case(conv1d(), X, None, {"masks": {"": keep(24, 40)}}),
    "conv2d": lambda: Case(pruned(conv2d()), IMAGE, "unstructured", TRAINS),
    "conv2d_given_mask": lambda: Case(conv2d(), IMAGE, None, {"masks": {"": keep(16, 8, 3, 3)}}),
    "conv2d_block": lambda: Case(pruned(conv2d(), filters), IMAGE, "block"),
    "multihead_stacked": lambda: Case(pruned(nn.MultiheadAttention(24, 2)), [(4, 2, 24)] * 3, None, TRAINS),
    "multihead_given_mask": lambda: Case(
        nn.MultiheadAttention(24, 2), [(4, 2, 24)] * 3, None, {"masks": {"in_proj_weight": keep(72, 24)}}
    ),
    "multihead_separate": lambda: Case(
        pruned(nn.MultiheadAttention(24, 2, kdim=16, vdim=40)), [(4, 2, 24), (4, 2, 16), (4, 2, 40)]
    ),
    "encoder_layer": lambda: Case(encoder_layer(), [(2, 4, 24)], None, TRAINS),
    "encoder": lambda: Case(nn.TransformerEncoder(encoder_layer(), 2), [(2, 4, 24)]),
    "sparse_linear": lambda: Case(sparse.SparseLinear(pruned(linear())), X),
    "sparse_linear_weight": lambda: Case(
        sparse.SparseLinear(linear(), weight_mask=keep(40, 24)), X, None, TRAINS
    ),
    "sparse_linear_input": lambda: Case(
        sparse.SparseLinear(linear(), input_mask=keep(8, 24)), [(2, 8, 24)], None, TRAINS
    ),
    "sparse_linear_output": lambda: Case(
        sparse.SparseLinear(linear(), output_mask=keep(8, 40)), [(2, 8, 24)], None, TRAINS
    ),
    "sparse_linear_features": lambda: Case(sparse.SparseLinear(linear(), input_mask=keep(24)), X),
    "sparse_conv2d": lambda: Case(sparse.SparseConv2d(conv2d(), weight_mask=keep(16, 8, 3, 3)), IMAGE),
    "csr_linear": lambda: Case(sparta_tune.compress(pruned(linear())), X, None, TRAINS),
    "signal_linear": lambda: Case(signal(), X),
    "matmul_a": lambda: Case(
        sparse.SparseMatMul(a_mask=keep(32, 24)), [(2, 32, 24), (2, 24, 16)], "unstructured", TRAINS
    ),
    "matmul_b": lambda: Case(sparse.SparseMatMul(b_mask=blocks(24, 16)), [(2, 32, 24), (2, 24, 16)], "block"),
    "matmul_out": lambda: Case(
        sparse.SparseMatMul(out_mask=blocks(32, 16)), [(2, 32, 24), (2, 24, 16)], "block"
    ),
    "matmul_compressed": lambda: Case(
        sparse.SparseMatMul(out_mask=keep(32, 16), transpose_b=True, compressed=True),
        [(2, 32, 24), (2, 16, 24)],
    ),
    "softmax": lambda: Case(
        sparse.SparseSoftmax(nn.Softmax(-1), keep(16, 32), temperature=2),
        [(2, 16, 32)],
        "elementwise",
        TRAINS,
    ),
    "softmax_block": lambda: Case(
        sparse.SparseSoftmax(nn.Softmax(-1), blocks(16, 32)), [(2, 16, 32)], "block", TRAINS
    ),
    "attention": lambda: Case(sparse.SparseAttention(keep(32, 32), scale=0.5), QKV, "scattered", TRAINS),
    "encoder_attention": lambda: Case(encoder_attention(), QKV, "tiled", TRAINS),
}


def mlp():
    return nn.Sequential(nn.LayerNorm(24), linear(), nn.GELU(), nn.Linear(40, 24))


def bitmap(layer, precision=None):
    return sparta_tune.compress(layer, layout="bitmap", precision=precision)


INT8, WIDE = {"precision": "int8"}, [(3, 200)]
FORMAT2_CASES = {
    name: CASES[name]
    for name in ("linear", "linear_given_mask", "conv2d", "encoder_layer", "csr_linear", "encoder_attention")
} | {
    "dense_int8": lambda: Case(linear(), X, "dense_int8", INT8),
    "unstructured_int8": lambda: Case(pruned(linear()), X, "unstructured_int8", INT8),
    "block_int8": lambda: Case(pruned(linear(), blocks), X, "block_int8", INT8),
    "bitmap": lambda: Case(bitmap(pruned(nn.Linear(200, 24))), WIDE, "in_place"),
    "bitmap_bfloat16": lambda: Case(bitmap(pruned(nn.Linear(200, 24)), "bfloat16"), WIDE, "in_place"),
    "bitmap_int8": lambda: Case(bitmap(pruned(nn.Linear(200, 24)), "int8"), WIDE, "in_place"),
    "bitmap_int8_unpruned": lambda: Case(bitmap(nn.Linear(200, 24), "int8"), WIDE, "in_place"),
    "fused": lambda: Case(pruned(mlp()), X, regions="panels"),
    "fused_int8": lambda: Case(mlp(), X, "dense_int8", INT8, regions="panels_int8"),
    "fused_conv": lambda: Case(
        nn.Sequential(pruned(conv2d()), nn.BatchNorm2d(16), nn.ReLU()), IMAGE, regions="direct"
    ),
}


def language_model():
    """A tied head, a layer with few zeros and others with many."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 1, "n_positions": 8, "vocab_size": 24}
    model = GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=0.2, bos_token_id=0, eos_token_id=0))
    pruned(model.transformer.h[0].mlp)
    return model.eval()


def build(name):
    case = (CASES | FORMAT2_CASES)[name]()
    case.model.to(case.dtype).eval()
    return case


def results(model, inputs, backward):
    """The output, and with `backward` the gradients of the inputs and of the parameters."""
    inputs = [x.detach().requires_grad_(backward) for x in inputs]
    with torch.set_grad_enabled(backward):
        output = model(*inputs)
    output = output[0] if isinstance(output, tuple) else output
    if not backward:
        return [output]
    weights = torch.arange(output.numel()).view(output.shape) % 7 / 8 - 0.25
    return [output.detach(), *torch.autograd.grad(output, [*inputs, *model.parameters()], weights)]
