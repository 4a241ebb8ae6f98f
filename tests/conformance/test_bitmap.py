"""The kernel for bitmap storage, on each way that a CPU spreads and multiplies, against a dense weight."""

import dataclasses

import pytest
import torch

from sparta_tune.backends import open_device
from sparta_tune.backends.cpu.isa.x86 import AVX2, AVX512, SSE
from sparta_tune.families import families
from sparta_tune.masks import BitmapMask
from sparta_tune.ops import Problem, bitmap
from tests.conformance.harness import check, kernel_for, nan_empty

FAMILY = families("bitmap_spmm", "cpu")["in_place"]
HOST = open_device("cpu")
WIDTHS = [SSE, AVX2, AVX512]


def device_of(isa, has_features):
    if HOST.isa not in WIDTHS[WIDTHS.index(isa) :]:
        pytest.skip(f"this CPU lacks {isa.name}")
    return dataclasses.replace(HOST, isa=isa, features=HOST.features if has_features else (), threads=3)


def scattered(shape, density):
    return BitmapMask.from_nonzeros(torch.rand(shape, generator=torch.Generator().manual_seed(0)) < density)


def planned(mask, storage, dtype, device=HOST):
    problem = Problem("bitmap_spmm", mask, dtype, 1, bitmap.storage_params(storage))
    config = next(iter(FAMILY.configs(problem, device)))
    return FAMILY.plan(
        problem, config, device, kernel_for(device, FAMILY.source(problem, config, device))
    ).run


@pytest.mark.parametrize(
    ("isa", "has_features", "storage", "dtype", "density"),
    [
        (AVX512, True, torch.bfloat16, torch.bfloat16, 0.5),
        (AVX512, True, torch.int8, torch.bfloat16, 0.5),
        (AVX512, False, torch.int8, torch.float32, 0.9),
        (AVX2, False, torch.bfloat16, torch.float32, 0.3),
        (AVX2, False, torch.int8, torch.float32, 0.5),
        (AVX2, True, torch.int8, torch.float32, 1),
        (SSE, False, torch.int8, torch.float32, 0.5),
        (SSE, False, torch.float32, torch.float32, 0.5),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_every_height_of_rows_and_several_tiles_deep(isa, has_features, storage, dtype, density):
    device, mask = device_of(isa, has_features), scattered((150, 1280 if density == 1 else 1299), density)
    for bucket, rows in [(16, (1, 2, 3, 7, 15)), (64, (9, 33, 530))]:
        problem = Problem("bitmap_spmm", mask, dtype, bucket, bitmap.storage_params(storage))
        for config in list(FAMILY.configs(problem, device))[-2:]:
            check(FAMILY, problem, config, device, rows=rows)


@pytest.mark.parametrize("rows", [3, 40])
def test_int8_survives_an_outlier_channel_and_keeps_rows_apart(rows):
    generator = torch.Generator().manual_seed(1)
    weight, x = (torch.randn(count, 1024, generator=generator) for count in (64, rows))
    weight[1:, 5], weight[7], x[:, 5] = 0, 0, 60
    mask = BitmapMask.from_nonzeros(weight)
    stored = bitmap.store(mask, lambda start, stop: weight[start:stop], torch.int8, weight.device)
    run, exact = planned(mask, torch.int8, torch.float32), x @ weight.T
    y = run(nan_empty, stored, x, None)
    assert (y - exact).norm() < 0.05 * exact.norm()  # one scale for a whole row would give 0.14
    assert not y[:, 7].any()
    x[0, 900], x[1] = torch.nan, 0
    spoiled = run(nan_empty, stored, x, None)
    assert spoiled[0].isnan().all() and not spoiled[1].any() and torch.equal(spoiled[2:], y[2:])


@pytest.mark.parametrize("rows", [1, 40])
def test_an_input_that_no_weight_reads_sets_no_scale(rows):
    generator = torch.Generator().manual_seed(2)
    weight, x = (torch.randn(count, 200, generator=generator) for count in (24, rows))
    weight[:, ::60], x[:, ::60] = 0, 1e4
    mask = BitmapMask.from_nonzeros(weight)
    stored = bitmap.store(mask, lambda start, stop: weight[start:stop], torch.int8, weight.device)
    y, exact = planned(mask, torch.int8, torch.float32)(nan_empty, stored, x, None), x @ weight.T
    assert (y - exact).norm() < 0.02 * exact.norm()
