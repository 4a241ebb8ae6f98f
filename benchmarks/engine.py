"""One inference engine on one ONNX file, in its own venv and process: `peers.py` starts and drives it.

Only NumPy and that engine are installed there. It saves the model's output, and then answers each line of
standard input, a number of seconds, with the milliseconds of each call that it made in so long.
"""

import functools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Call = Callable[[], Any]
Feed = dict[str, np.ndarray]
Engine = Callable[[Feed], np.ndarray]


def burst(call: Callable[[], object], seconds: float) -> list[float]:
    """The milliseconds of each call made in `seconds`, and of one at least."""
    times: list[float] = []
    while not times or sum(times) < seconds * 1e3:
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e3)
    return times


def kept(path: Path, write: Callable[[Path], object]) -> Path:
    """`path`, written unless an earlier run left it whole."""
    if not (done := path.with_name(f"{path.name}.done")).exists():
        write(path)
        done.touch()
    return path


def deepsparse(path: Path, feeds: list[Feed], precision: str, threads: int) -> list[Engine]:
    import deepsparse

    engine = deepsparse.Engine(str(path), batch_size=len(next(iter(feeds[0].values()))), num_cores=threads)
    return [lambda feed: engine.run(list(feed.values()), val_inp=False)[0]]


def openvino(path: Path, feeds: list[Feed], precision: str, threads: int) -> list[Engine]:
    """Int8 is NNCF's, calibrated on the very inputs. Its other layers may run in bfloat16."""
    import openvino as ov

    core = ov.Core()

    def quantise(target: Path) -> None:
        import nncf

        kind = nncf.ModelType.TRANSFORMER if next(iter(feeds[0].values())).ndim < 4 else None
        model = nncf.quantize(
            core.read_model(path), nncf.Dataset(feeds), model_type=kind, subset_size=len(feeds)
        )
        ov.save_model(model, target, compress_to_fp16=False)

    def start(hint: str) -> Engine:
        config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": hint}
        config |= {"INFERENCE_NUM_THREADS": str(threads), "ENABLE_HYPER_THREADING": "YES"}
        request = core.compile_model(source, "CPU", config).create_infer_request()
        return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True)[0]

    has_bfloat16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    if precision == "bfloat16" and not has_bfloat16:
        raise SystemExit("OpenVINO has no bfloat16 on this processor")
    source = kept(path.with_name("nncf.xml"), quantise) if precision == "int8" else path
    hints = {"float32": ["f32"], "bfloat16": ["bf16"], "int8": ["f32", *["bf16"] * has_bfloat16]}
    return [start(hint) for hint in hints["int8" if precision == "exported" else precision]]


def onnxruntime(path: Path, feeds: list[Feed], precision: str, threads: int) -> list[Engine]:
    """The file as it is, and after ONNX Runtime's own optimiser for transformers unless it is our export."""
    import onnxruntime as ort

    def fuse(target: Path) -> None:
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(str(path), opt_level=0).save_model_to_file(str(target))

    def start(source: Path) -> Engine:
        def quantise(target: Path) -> None:
            from onnx import TensorProto
            from onnxruntime.quantization import quantize_dynamic

            kinds, extra = ["MatMul", "Attention"], {"DefaultTensorType": TensorProto.FLOAT}
            quantize_dynamic(source, target, kinds, per_channel=True, extra_options=extra)

        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        # Its threads would otherwise spin on through the next contender's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if source.name == "tuned.onnx":
            options.register_custom_ops_library(str(source.with_name("kernels.so")))
        model = kept(source.with_suffix(".int8.onnx"), quantise) if precision == "int8" else source
        session = ort.InferenceSession(model, options)
        return lambda feed: session.run(None, feed)[0]

    others = [] if precision == "exported" else [kept(path.with_name("fused.onnx"), fuse)]
    return [start(source) for source in (path, *others)]


ENGINES = {engine.__name__: engine for engine in (deepsparse, openvino, onnxruntime)}


def run_all(engine: Engine, feeds: list[Feed]) -> np.ndarray:
    """An engine may write each output over the last."""
    return engine(feeds[0]) if len(feeds) == 1 else np.concatenate([engine(feed).copy() for feed in feeds])


def fastest(settings: list[Call]) -> Call:
    if len(settings) == 1:
        return settings[0]
    times: list[list[float]] = [[] for _ in settings]
    for _ in range(4):
        for own, call in zip(times, settings, strict=True):
            own += burst(call, 0.05)
    return min(zip(times, settings, strict=True), key=lambda pair: statistics.median(pair[0][1:]))[1]


def main(name: str, precision: str, threads: str, model: str, inputs: str, output: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the engines print banners
    calls: dict[str, Feed] = {}
    for key, array in np.load(inputs).items():
        calls.setdefault(key.partition(" ")[0], {})[key.partition(" ")[2]] = array
    feeds = list(calls.values())
    engines = ENGINES[name](Path(model), feeds, precision, int(threads))
    call = fastest([functools.partial(run_all, engine, feeds) for engine in engines])
    np.save(output, call())
    print("[]", file=answers)
    for line in sys.stdin:
        print(json.dumps(burst(call, float(line))), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
