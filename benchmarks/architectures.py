"""Whole models pruned to 90% by magnitude, tuned, and compared with their untuned selves in float32.

    python -m benchmarks.architectures [gpt2 t5 vit encoder compress]

All but `encoder` have real weights, which are downloaded from Hugging Face.
"""

import copy
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn

import sparta_tune
from benchmarks.memory import held_bytes
from benchmarks.workloads import Bench, checked_error, run, show
from sparta_tune.model.layers.discovery import sites

SPARSITY = 0.9
NEW_TOKENS = 32
PROMPT = (
    "translate English to German: Most weights of a large network can be set to zero, but a processor "
    "gains nothing from that until a kernel has been written to skip them."
)
ROUNDING = 1e-4
Pair = dict[str, Any]


def pretrained(kind: Any, name: str) -> Any:
    return kind.from_pretrained(name, dtype=torch.float32).eval()


def compare(bench: Bench, title: str, dense: nn.Module, call: Callable[[Any], Sequence[Tensor]]) -> Pair:
    """Tune a copy of `dense` on `call`, check its outputs, and time the two."""
    models = {"dense": dense, "tuned": copy.deepcopy(dense)}
    start = time.monotonic()
    report = bench.tune(models["tuned"], call)
    sparse = sum(layer.kernel != "dense" for layer in report.layers)
    print(f"\n{title}\ntuned in {time.monotonic() - start:.0f} s and {report.trials} trials", end="; ")
    print(f"sparse kernels for {sparse} of {len(report.layers)} layers and row counts")
    error = checked_error(call(models["tuned"]), call(dense), ROUNDING)
    show("whole call", bench.medians({n: functools.partial(call, m) for n, m in models.items()}), error)
    weights = {site.weight.data_ptr(): site.weight.nbytes for site in sites(models["tuned"])}
    added = held_bytes(models["tuned"]) - held_bytes(copy.deepcopy(dense))
    print(
        f"masks and packed data add {added / sum(weights.values()):.1%} to the pruned layers' dense weights"
    )
    return models


def generating(bench: Bench, kind: Any, name: str) -> tuple[Pair, Tensor]:
    model = pretrained(kind, name)
    sparta_tune.sparsify.prune(model, SPARSITY)
    inputs = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
    options |= {"pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}

    def generate(model: Any) -> Sequence[Tensor]:
        return tuple(model.generate(**inputs, **options).logits)

    title = f"{name}: generate, {inputs['input_ids'].shape[1]} tokens in and {NEW_TOKENS} out"
    return compare(bench, title, model, generate), inputs["input_ids"]


def one_token_in_blocks(model: Any, ids: Tensor) -> Callable[[], list[Tensor]]:
    """Replays the blocks' calls for the token after `ids`, without the embeddings and the dense head."""
    blocks, calls = model.transformer.h, []
    hooks = [b.register_forward_pre_hook(lambda *call: calls.append(call), with_kwargs=True) for b in blocks]
    model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=2, min_new_tokens=2, pad_token_id=0
    )
    for hook in hooks:
        hook.remove()
    del calls[: -len(blocks)]
    cache = next(a for a in (*calls[0][1], *calls[0][2].values()) if isinstance(a, transformers.Cache))

    def replay() -> list[Tensor]:
        cache.crop(-1)
        return [block(*args, **kwargs)[0] for block, args, kwargs in calls]

    return replay


def gpt2(bench: Bench) -> None:
    models, ids = generating(bench, transformers.AutoModelForCausalLM, "distilbert/distilgpt2")
    calls = {name: one_token_in_blocks(model, ids) for name, model in models.items()}
    error = checked_error(calls["tuned"](), calls["dense"](), ROUNDING)
    show("the blocks, per generated token", bench.medians(calls), error)


def t5(bench: Bench) -> None:
    generating(bench, transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small")


def vit(bench: Bench) -> None:
    name, image = "google/vit-base-patch16-224", torch.randn(1, 3, 224, 224)
    model = pretrained(transformers.AutoModelForImageClassification, name)
    sparta_tune.sparsify.prune(model, SPARSITY, exclude="classifier")
    compare(bench, f"{name}: one image", model, lambda model: [model(image).logits])


def encoder(bench: Bench) -> None:
    layers = [nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True) for _ in range(6)]
    model, x = nn.TransformerEncoder(layers[0], len(layers)), torch.randn(8, 128, 768)
    model.layers = nn.ModuleList(layers)  # as built, they are copies, and would share their masks
    sparta_tune.sparsify.prune(model.eval(), SPARSITY)
    title = "nn.TransformerEncoder against its fast path: six layers of width 768, 8x128 tokens"
    compare(bench, title, model, lambda model: [model(x)])


def compress(bench: Bench) -> None:
    name, ids = "google-bert/bert-base-uncased", torch.randint(1000, 30000, (8, 128))
    dense = pretrained(transformers.AutoModel, name)
    sparta_tune.sparsify.prune(dense.encoder, SPARSITY)
    models = compare(bench, f"{name}: 8x128 tokens", dense, lambda model: [model(ids).last_hidden_state])
    small: Any = sparta_tune.compress(models["tuned"])
    error = checked_error([small(ids).last_hidden_state], [dense(ids).last_hidden_state], ROUNDING)
    show("after compress", bench.medians({n: functools.partial(m, ids) for n, m in models.items()}), error)
    encoders = small.encoder, copy.deepcopy(dense.encoder)
    sizes = {
        "saves to": [len(safetensors.torch.save(part.state_dict())) for part in encoders],
        "holds": [held_bytes(part) for part in encoders],
    }
    for verb, (after, before) in sizes.items():
        print(f"the encoder {verb} {after / 1e6:.1f} MB of {before / 1e6:.1f} MB, {after / before:.1%}")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with torch.no_grad():
        run(__doc__, [gpt2, t5, vit, encoder, compress], seconds=8)
