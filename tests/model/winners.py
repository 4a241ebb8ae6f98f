"""Tuning without timing: put a chosen family's winners in the cache, and let `tune` bind them."""

import collections
import contextlib
import copy
import dataclasses

import torch
from torch import nn

import sparta_tune
from sparta_tune.backends import open_device
from sparta_tune.families import families
from sparta_tune.model.binding.survey import Survey
from sparta_tune.store import Cache, Winner, binary_name, winner_key


def seed(model, inputs, *, family=None, masks=None, rows=(), backward=False, cache_dir=None, precision=None):
    """Make `family` the cached winner of every problem. Where it does not serve, a compiled one is."""
    survey = Survey(model, inputs, masks, rows, backward, precision)
    survey.undo()
    seed_tasks(survey.tasks, family, Cache(cache_dir))


def seed_tasks(tasks, family, cache):
    for task in tasks:
        problem, device = task.problem, open_device(task.device)
        known = families(problem.op, "cpu")
        order = [known[name] for name in (family, "unstructured") if name in known]
        order += [other for other in known.values() if "cpu" in type(other).__module__] + [known["dense"]]
        order = [other for other in order if problem.allows(other.precision_for(problem))]
        chosen, config = next((f, c) for f in order for c in f.configs(problem, device))
        source = chosen.source(problem, config, device)
        name = source and binary_name(source, device)
        if source and cache.binary(name) is None:
            cache.put_binary(name, device.compile(source))
        key, profile = winner_key(problem, device), [[1, 1.0, 0.5], [4, 1.0, 2.0]]
        digest = source and source.digest
        facts = {"features": sorted(source.features if source else ()), "met": list(known), "cold": True}
        winner = Winner(key, chosen.name, config, problem.rows, 2.0, 1.0, digest, name, profile, **facts)
        cache.put_winner(dataclasses.replace(winner, layout_version=chosen.layout_version))


def tuned(model, inputs, *, family=None, **options):
    """`tune`'s report, where seeded winners are bound. They beat dense from 4 rows, and lose at 1."""
    seed(model, inputs, family=family, **options)
    report = sparta_tune.tune(model, inputs, time_budget=0, **options)
    assert report.trials == 0 and all(layer.cached for layer in report.layers if layer.rows)
    return report


@contextlib.contextmanager
def launches():
    """Counts the sparse kernels that plans run, by `(direction, op)`, in any model that exists by now."""
    from sparta_tune.runtime.library import operators

    counts = collections.Counter()
    kernels = {
        binding.kernel: (slot.direction, slot.op)
        for operator in list(operators.values())
        for slot in operator.slots
        for binding in slot.bindings
        if not binding.kernel.is_dense
    }
    originals = {kernel: kernel.run for kernel in kernels}
    for kernel, run in originals.items():

        def counted(*args, run=run, key=kernels[kernel]):
            counts[key] += 1
            return run(*args)

        kernel.run = counted
    try:
        yield counts
    finally:
        for kernel, run in originals.items():
            kernel.run = run


def run_sparse(model, *args, kernels=None, **kwargs):
    """The model's result, from a call that ran so many sparse kernels, or at least one."""
    with launches() as counts:
        result = model(*args, **kwargs)
    assert counts.total() > 0 if kernels is None else counts.total() == kernels
    return result


def pruned(module, sparsity=0.8):
    """Zeroes weights at random, by multiplying: that leaves -0.0 too."""
    with torch.no_grad():
        for name, weight in module.named_parameters():
            if weight.dim() == 2 and name.endswith("weight"):
                weight.mul_(torch.rand(weight.shape) >= sparsity)
    return module


def mlp():
    return pruned(nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 17, bias=False)))


def with_twin(model):
    return model, copy.deepcopy(model)


def close(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
