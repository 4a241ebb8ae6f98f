"""The cache, through `tune` and `load`."""

import dataclasses
import errno
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparta_tune import load, tune
from sparta_tune.backends import cpu
from sparta_tune.families import families
from sparta_tune.store import Cache, Winner
from sparta_tune.store.cache import decode_winner, encode_winner
from tests.tuning import plugin
from tests.tuning.helpers import assert_right, inputs, pruned, stack

KEY = {
    "op": "spmm",
    "shape": [4, 4],
    "mask": "ab",
    "params": {},
    "rows": 8,
    "dtype": "float32",
    "tf32": False,
}
KEY |= {"target": "avx2", "device": "a CPU", "threads": 2}
DAMAGE = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "one byte": lambda data: data[:-40] + bytes([data[-40] ^ 1]) + data[-39:],
    "later format": lambda data: data.replace(b'"format": 3', b'"format": 4').replace(
        b"kernel 1", b"kernel 2"
    ),
}


def miss(layer, x=None):
    with pytest.raises(LookupError) as error:
        load(layer, inputs() if x is None else x, strict=True)
    return str(error.value)


def test_two_masks_of_one_shape_get_their_own_winners():
    model = stack(2)
    assert tune(model, inputs()).trials == 2
    assert len({winner.key["mask"] for winner in Cache().winners()}) == 2
    assert_right(model)


def test_new_values_under_the_same_mask_need_no_trial_unless_forced():
    tune(pruned(), inputs())
    layer = pruned()
    report = tune(layer, inputs())
    assert (report.trials, report.layers[0].cached, report.layers[0].kernel) == (0, True, "good")
    assert_right(layer)
    assert tune(layer, inputs(), force=True).trials == 1


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_winner_is_a_miss(cache_dir, damage):
    tune(pruned(), inputs())
    (path,) = cache_dir.glob("winners/*/*.json")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert "no winner" in miss(pruned())
    assert tune(pruned(), inputs()).trials == 1
    assert load(pruned(), inputs(), strict=True).layers[0].kernel == "good"


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_binary_is_never_returned(tmp_path, damage):
    cache, binary = Cache(tmp_path), bytes(range(200))
    cache.put_binary("a", binary)
    assert cache.binary("a") == binary
    shutil.copy(cache.binary_path("a"), cache.binary_path("b"))
    cache.binary_path("a").write_bytes(DAMAGE[damage](cache.binary_path("a").read_bytes()))
    assert (cache.binary("a"), cache.binary("b")) == (None, None)


@given(st.integers(0, 10_000), st.integers(0, 255))
def test_no_changed_byte_gives_another_winner(position, byte):
    winner = Winner(KEY, "block", {"depth": 128}, 8, 2.5, 1.25)
    assert decode_winner(encode_winner(winner)) == winner
    data = bytearray(encode_winner(winner))
    data[position % len(data)] = byte
    assert decode_winner(bytes(data)) in (None, winner)


def test_another_dtype_bucket_or_mask_bit_is_a_miss_that_says_what_differs():
    tune(pruned(), inputs())
    assert "dtype is float64 here and float32 there" in miss(pruned().double(), inputs().double())
    assert "rows is 16 here and 8 there" in miss(pruned(), inputs(9))
    layer = pruned()
    weights = layer.weight.data.view(-1)
    kept, dropped = weights.nonzero()[0], (weights == 0).nonzero()[0]
    weights[kept], weights[dropped] = 0, 1
    assert "no winner for this mask" in miss(layer)


def test_another_thread_count_is_a_miss():
    tune(pruned(), inputs())
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        assert f"threads is {threads + 1} here and {threads} there" in miss(pruned())
    finally:
        torch.set_num_threads(threads)


def test_another_cpu_borrows_the_winner_and_is_a_miss_if_strict(monkeypatch):
    tune(pruned(), inputs())
    other = dataclasses.replace(cpu.open_device(torch.device("cpu")), name="Another CPU")
    monkeypatch.setattr(cpu, "open_device", lambda device: other)
    layer = pruned()
    with pytest.raises(LookupError, match="device is Another CPU here"):
        load(layer, inputs(), strict=True)
    (entry,) = load(layer, inputs()).layers
    assert entry.kernel == "good" and "tuned for" in entry.reason
    assert_right(layer)


def test_a_family_that_is_gone_is_a_reported_miss(offer, monkeypatch):
    tune(pruned(), inputs())
    monkeypatch.setattr(plugin, "FAMILIES", [family for family in plugin.FAMILIES if family.name != "good"])
    assert "good, no longer exists" in miss(pruned())
    offer("tiled")
    assert tune(pruned(), inputs(), max_trials=1).layers[0].kernel == "tiled"


def test_changed_source_is_rebuilt_and_rechecked_without_a_search(offer, monkeypatch):
    offer("native")
    tune(pruned(), inputs())
    (old,) = Cache().winners()
    monkeypatch.setenv("TEST_SOURCE", "edited")
    layer = pruned()
    report = load(layer, inputs(), strict=True)
    (new,) = Cache().winners()
    assert (report.trials, new.family, new.config) == (0, "native", old.config)
    assert new.binary != old.binary
    assert_right(layer)

    Cache().binary_path(new.binary).write_bytes(b"damaged")
    assert load(pruned(), inputs(), strict=True).layers[0].kernel == "native"
    assert Cache().binary(new.binary)

    monkeypatch.setenv("TEST_SOURCE", "wrong")
    assert "could not be rebuilt" in miss(pruned())


def test_a_binary_outlives_changes_to_its_source_until_the_layout_version_changes(offer, monkeypatch):
    offer("native")
    native = families("spmm", "cpu")["native"]
    monkeypatch.setattr(native, "layout_version", 1)
    tune(pruned(), inputs())
    (old,) = Cache().winners()
    monkeypatch.setenv("TEST_SOURCE", "edited")
    load(pruned(), inputs(), strict=True)
    assert list(Cache().winners()) == [old]

    monkeypatch.setattr(native, "layout_version", 2)
    assert load(pruned(), inputs(), strict=True).trials == 0
    (new,) = Cache().winners()
    assert (new.layout_version, new.config) == (2, old.config) and new.binary != old.binary


def test_a_subclass_does_not_inherit_a_layout_version():
    class Variant(type(families("conv2d", "cpu")["block"])):
        pass

    assert Variant.layout_version is None and Variant.__base__.layout_version


@pytest.mark.parametrize("fault", ["read-only", "full"])
def test_a_cache_that_cannot_be_written_still_tunes_with_one_warning(tmp_path, monkeypatch, fault):
    folder = tmp_path / "cache"
    if fault == "read-only":
        folder.touch()  # permissions would not stop root
    else:

        def half_written(path, content):
            with path.open("wb") as file:
                file.write(content[:10])
            raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(Path, "write_bytes", half_written)
    model = stack(3)
    with pytest.warns(UserWarning, match="cannot write") as warned:
        report = tune(model, inputs(), cache_dir=folder)
    assert len(warned) == 1
    assert [layer.kernel for layer in report.layers] == ["good"] * 3
    assert not list(tmp_path.rglob("*.json")) + list(tmp_path.rglob("*.tmp"))
    assert_right(model)
