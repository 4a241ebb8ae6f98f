"""Each page's Python runs as printed, on kernels. Searches and training are cut short."""

import functools
import re
from pathlib import Path

import pytest
import torch

import sparta_tune
from sparta_tune import sparsify
from sparta_tune.jobs import text_models
from sparta_tune.model.folders import recipe
from sparta_tune.optimizing import api, serving
from tests.model.winners import launches, seed
from tests.pruning.models import tiny
from tests.test_docs import PAGES

EXAMPLES = {
    page.name: blocks
    for page in PAGES
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if "FAMILIES" not in blocks[0] and ".cuda()" not in blocks[0]  # test_docs.py and cuda/test_gpu.py
}


@pytest.fixture
def quick(monkeypatch, tmp_path, kernels_win):
    """Each model that an example tunes or loads is then called, and must run its kernels."""
    tune, load, read_text = sparta_tune.tune, sparta_tune.load, text_models.read_text
    optimize, from_pretrained = sparta_tune.optimize, sparta_tune.from_pretrained
    from_dict = (bert := pytest.importorskip("transformers").BertConfig).from_dict

    def tuned(model, sample, **options):
        keyed = {name: options[name] for name in ("rows", "precision", "cache_dir") if name in options}
        seed(model, sample, family="dense_int8" if options.get("precision") else None, **keyed)
        report = tune(model, sample, **{**options, "max_trials": 1})
        check(model, sample, options.get("fuse"), options.get("precision"))
        return report

    def loaded(model, sample=None, **options):
        report = load(model, sample, **options)
        if sample is None:
            check_saved(model)
        else:
            check(model, sample, options.get("fuse"), options.get("precision"))
        return report

    def opened(*arguments, **options):
        check_saved(model := from_pretrained(*arguments, **options))
        return model

    def optimized(model, batches, **options):
        """Its rounds have tests of their own."""
        return optimize(model, batches[:200], **{**options, "keep": 0.9, "time_budget": 800})

    def with_one_block(config, **options):
        return from_dict(config | {"num_hidden_layers": 1}, **options)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bert, "from_dict", with_one_block)
    monkeypatch.setattr(sparta_tune, "tune", tuned)
    Path("corpus.txt").write_text(read_text(None)[:9000])
    monkeypatch.setattr(sparta_tune, "load", loaded)
    monkeypatch.setattr(sparta_tune, "from_pretrained", opened)
    monkeypatch.setattr(sparta_tune, "optimize", optimized)
    monkeypatch.setattr(serving, "tune", tuned)
    monkeypatch.setattr(api._Run, "_prune", lambda *_: None)
    monkeypatch.setattr(text_models, "read_text", lambda path: read_text(path)[:8000])
    monkeypatch.setattr(sparsify, "recover", functools.partial(sparsify.recover, steps=2))


def check_saved(model):
    for module in model.modules():
        if own := recipe.of(module):
            check(module, own.sample("cpu"), own.fuse, "int8")


def check(model, sample, fuse, precision):
    """A call as the examples make it, with gradients on."""
    with launches() as counts:
        if callable(sample):
            sample(model)
        elif hasattr(sample, "keys"):
            model(**sample)
        else:
            model(*sample) if isinstance(sample, list | tuple) else model(sample)
    ran = sparta_tune.last_call(model)
    if fuse:
        assert ran.regions and "unfused" not in ran.regions.values(), ran
    else:
        assert counts.total()
    assert bool(precision) == any("int8" in kernel for kernel in ran.layers.values()), ran


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("page", EXAMPLES)
def test_a_pages_examples_run_on_kernels(page):
    pytest.importorskip("sentence_transformers")
    language_model = tiny("llama")
    sparsify.prune(language_model, 0.5, exclude=["lm_head"])
    language_model.save_pretrained("pruned")
    names = {"folder": "pruned", "ids": torch.randint(50, (1, 8))}
    for block in EXAMPLES[page]:
        exec(compile(block, page, "exec"), names)
