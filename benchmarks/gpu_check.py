"""All there is to run on a GPU, in under 10 minutes: `python -m benchmarks.gpu_check [--out FILE]`.

The GPU tests and compute-sanitizer run side by side, and then the benchmark has the GPU to itself. Whatever
passes its time limit is stopped and reported. It needs no network, and no installation of this package.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from sparta_tune.backends import Unavailable, open_device

ROOT = Path(__file__).parent.parent
TESTS = "tests/cuda/test_gpu.py"
TOOLS = ("memcheck", "racecheck", "synccheck")
_PYTEST = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--tb=short")
_TESTING_SHARE = 0.4
_MOST_SHARDS = 8
_TUNING_SHARE = 1 / 25
"""Of the benchmark's time, for each workload's search. The peers' compilers take much of the rest."""


def run(command: list[str], deadline: float, **variables: str) -> dict[str, Any]:
    """Its `status` is "passed", "failed", "skipped" or "out of time"."""
    began, environment = time.monotonic(), {**os.environ, "PYTHONUNBUFFERED": "1", **variables}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            status = "failed" if process.wait(max(0, deadline - began)) else "passed"
        except subprocess.TimeoutExpired:
            status = "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its workers
            process.wait()
        log.seek(0)
        output = log.read()
    if status == "passed" and not re.search(r"\d+ passed|^Trial logs", output, re.MULTILINE):
        status = "skipped"
    seconds = round(time.monotonic() - began, 1)
    return {"status": status, "seconds": seconds, "command": command, "output": output[-100_000:]}


def shards(count: int, deadline: float) -> list[list[str]]:
    """The GPU tests, dealt out. Those that need much memory stay in one process, and so take turns."""
    listed = run([*_PYTEST, "--collect-only", "-q", TESTS], deadline)["output"].splitlines()
    names = [line for line in listed if line.startswith(f"{TESTS}::")]
    large = [name for name in names if "past_32_bits" in name]
    others = [name for name in names if name not in large]
    dealt = [others[first::count] + (large if first == 0 else []) for first in range(count)]
    return [shard for shard in dealt if shard] or [[TESTS]]  # which shows why nothing was collected


def sanitize(tool: str, deadline: float) -> dict[str, Any]:
    sanitizer = shutil.which("compute-sanitizer")
    if sanitizer is None:
        return {"status": "skipped", "output": "compute-sanitizer, of the CUDA toolkit, is not on the PATH"}
    templates = "".join(path.read_text() for path in ROOT.glob("templates/*.cu.j2"))
    kernels = sorted(set(re.findall(r"^KERNEL\(.*?\) (\w+)\(", templates, re.MULTILINE)))
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    options += [word for name in kernels for word in ("--kernel-name", f"kne={name}")]
    command = [sanitizer, *options, *_PYTEST, "-v", f"{TESTS}::test_first_config"]
    # Without torch's pool, each tensor's bounds are those of an allocation.
    return run(command, deadline, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def machine() -> dict[str, Any]:
    about: dict[str, Any] = {"python": sys.version, "torch": torch.__version__, "cuda": torch.version.cuda}
    try:
        device = open_device("cuda")
        return about | device.signature | {"target": device.target, "compiler": device.compiler()}
    except Unavailable as error:
        return about | {"unavailable": str(error)}


def main(out: Path, seconds: float) -> None:
    """Write every result to OUT within SECONDS. The exit status is 0 only if all of it ran and passed."""
    began = time.monotonic()
    results: dict[str, Any] = {"format": 1, "machine": machine(), "stages": {}}

    def record(stages: dict[str, dict[str, Any]]) -> None:
        results["stages"] |= stages
        out.write_text(json.dumps(results, indent=1))
        for name, stage in stages.items():
            print(f"{name}: {stage['status']}", flush=True)

    record({})
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(_MOST_SHARDS + len(TOOLS)) as pool:
        deadline = began + _TESTING_SHARE * seconds
        jobs = {tool: pool.submit(sanitize, tool, deadline) for tool in TOOLS}
        count = max(1, min(_MOST_SHARDS, len(os.sched_getaffinity(0)) - len(TOOLS)))
        for number, shard in enumerate(shards(count, deadline), 1):
            command = [*_PYTEST, "-v", "-rs", f"--basetemp={folder}/tests{number}", *shard]
            jobs[f"tests {number}"] = pool.submit(run, command, deadline, OMP_NUM_THREADS="2")
        record({name: job.result() for name, job in jobs.items()})

        rows, tuning = Path(folder, "rows.json"), _TUNING_SHARE * (began + seconds - time.monotonic())
        options = ["--cache-dir", folder, "--tuning-seconds", f"{max(1, tuning):.0f}", "--rows", str(rows)]
        command = [sys.executable, "-m", "benchmarks.gpu", *options]
        benchmark = run(command, began + seconds, SPARTA_TUNE_CACHE=folder)
        results["figures"] = json.loads(rows.read_text()) if rows.exists() else []
        results["trial_logs"] = {path.name: path.read_text() for path in Path(folder).glob("logs/*.jsonl")}
        record({"benchmark": benchmark})
    print(f"{results['machine'].get('unavailable', benchmark['output'])}\nResults: {out}")
    sys.exit(any(stage["status"] != "passed" for stage in results["stages"].values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=main.__doc__)  # typer would need pydantic
    parser.add_argument("--out", type=Path, default=Path("gpu-results.json"))
    parser.add_argument("--seconds", type=float, default=560)
    main(**vars(parser.parse_args()))
