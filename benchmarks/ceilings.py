"""What this machine can do at most: `python -m benchmarks.ceilings`.

An unstructured kernel loads a vector of activations for each multiply-add, so its ceiling is the rate of
that loop with everything in L1. A block kernel's is the rate of multiply-adds alone.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.timing import machine, medians
from sparta_tune.backends.cpu import open_device, tir_source
from sparta_tune.kernels.cpu import tir
from sparta_tune.kernels.cpu.signature import Signature

_ENTRIES, _COLUMNS, _VECTORS, _MEMBERS = 768, 48, 4, 3


def build(lanes: int, loads: bool) -> Any:
    with tir.function() as f:
        given = f.arguments(Signature("panel offsets values out repeats threads"))
        with tir.workers(given.threads) as worker:
            panel, values, out = given.arrays("panel values out", "float32")
            offsets, places = f.array(given.offsets, "uint16"), range(0, _MEMBERS * _VECTORS * lanes, lanes)
            sums = {at: tir.registers(lanes) for at in places}
            for at, acc in sums.items():
                acc.store(0, panel.load(at, lanes))
            with tir.loop(given.repeats), tir.loop(_ENTRIES // _MEMBERS) as step:
                for at, acc in sums.items():
                    member, column = divmod(at, _VECTORS * lanes)
                    entry = step * _MEMBERS + member
                    weight = tir.broadcast(values[entry], lanes)
                    other = panel.load(offsets[entry] * 2 + column, lanes) if loads else weight
                    acc.store(0, acc.load(0, lanes) + weight * other)
            for at, acc in sums.items():
                out.store(worker * len(places) * lanes + at, acc.load(0, lanes))
    return f.schedule()


@functools.cache
def probes() -> dict[str, tuple[Callable[[], object], float]]:
    """Calls that run at a ceiling, and the multiply-adds or bytes in each."""
    from benchmarks import ceilings  # under `python -m`, this module is __main__, which no recipe can name

    cpu, repeats = open_device(torch.device("cpu")), 500
    width = _VECTORS * cpu.lanes
    offsets = (torch.randint(_COLUMNS, (_ENTRIES,)) * width // 2).to(torch.uint16)
    tensors = (
        torch.randn(_COLUMNS * width),
        offsets,
        torch.randn(_ENTRIES),
        torch.empty(cpu.threads, _MEMBERS, width),
    )

    def loop(loads: bool) -> tuple[Callable[[], object], float]:
        kernel = cpu.load(cpu.compile(tir_source(ceilings.build, lanes=cpu.lanes, loads=loads)))
        products = repeats * _ENTRIES * width * cpu.threads
        return lambda: kernel(*(t.data_ptr() for t in tensors), repeats, cpu.threads), products

    large = torch.ones(1 << 25)
    return {
        "multiply-add": loop(False),
        "load and multiply-add": loop(True),
        "memory": (large.sum, large.nbytes),
    }


def main() -> None:
    print(machine())
    for name, ms in medians({name: call for name, (call, _) in probes().items()}, seconds=3).items():
        print(
            f"{name}: {probes()[name][1] / ms / 1e6:.1f} {'GB' if name == 'memory' else 'G multiply-adds'}/s"
        )


if __name__ == "__main__":
    main()
