"""A kernel runs only on a CPU with the features that it was compiled for."""

import dataclasses
import os
import subprocess
import sys

import pytest
import torch

from sparta_tune.backends import Source, Unavailable, open_device
from sparta_tune.backends.cpu import features
from sparta_tune.backends.cpu.isa.x86 import AVX2, AVX512, SSE
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem
from sparta_tune.store import Cache, Winner, binary_name, winner_key
from sparta_tune.tuning import Settings, Tuner

PROBLEM = Problem("spmm", Mask.sliding_window(32, 2), torch.bfloat16, 8)


def cpu(*names, isa=AVX512):
    return dataclasses.replace(open_device("cpu"), isa=isa, features=frozenset(names))


def offer(monkeypatch, *names, amx_allowed=True):
    facts = {**torch.cpu.get_capabilities(), **{name: name in names for name in AVX512.extensions}}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: facts)
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: amx_allowed)


def test_features_narrow_with_the_vectors():
    assert cpu("avx_vnni", "amx_bf16").features == {"avx_vnni", "amx_bf16"}
    assert cpu("avx_vnni", "amx_bf16", isa=AVX2).features == {"avx_vnni"}
    assert cpu("avx_vnni", "amx_bf16", isa=SSE).features == set()
    script = "from sparta_tune.backends import open_device; assert not open_device('cpu').features"
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"ATEN_CPU_CAPABILITY": "default"}, check=True
    )


@pytest.mark.parametrize("allowed", [True, False])
def test_amx_is_a_feature_only_where_the_system_allows_it(monkeypatch, allowed):
    offer(monkeypatch, "amx_bf16", "avx512_bf16", amx_allowed=allowed)
    assert features.host_features() == ({"amx_bf16", "avx512_bf16"} if allowed else {"avx512_bf16"})


def test_features_are_in_a_key_only_under_a_precision():
    assert winner_key(PROBLEM, cpu("amx_bf16")) == winner_key(PROBLEM, cpu())
    lower = dataclasses.replace(PROBLEM, precision="int8")
    assert winner_key(lower, cpu("amx_bf16")) != winner_key(lower, cpu("avx512_bf16"))


def test_features_name_another_binary():
    plain, wider = Source("text"), Source("text", features=frozenset({"amx_bf16"}))
    assert binary_name(plain, cpu("amx_bf16")) == binary_name(plain, cpu()) != binary_name(wider, cpu())


def test_a_binary_is_not_loaded_without_its_features(monkeypatch):
    binary = features.marked(b"\x7fELF\ncode", frozenset({"amx_bf16", "avx512_bf16"}))
    assert features.unmarked(binary) == (b"\x7fELF\ncode", {"amx_bf16", "avx512_bf16"})
    offer(monkeypatch, "avx512_bf16")
    for device in cpu("avx512_bf16"), cpu("avx512_bf16", "amx_bf16"):
        with pytest.raises(Unavailable, match="needs amx_bf16, which"):
            device.load(binary)


def test_a_winner_from_a_cpu_of_the_same_name_needs_its_features(monkeypatch, tmp_path):
    offer(monkeypatch)
    device, cache = open_device("cpu"), Cache(tmp_path)
    winner = Winner(winner_key(PROBLEM, device), "block", {}, 8, 2.0, 1.0, features=["avx_vnni"])
    cache.put_winner(winner)
    with Tuner(cache, Settings()) as tuner:
        outcome = tuner.lookup(PROBLEM, torch.device("cpu"))
    assert outcome.winner is None and "need avx_vnni" in outcome.reason
    travelled = dataclasses.replace(winner, key=winner_key(PROBLEM, cpu()))
    assert travelled.obstacle(cpu("avx_vnni")) == ""
    assert "for avx512" in travelled.obstacle(cpu("avx_vnni", isa=AVX2))
