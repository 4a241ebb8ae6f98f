"""Jobs on a Dask cluster on loopback."""

import concurrent.futures
import contextlib
import dataclasses
import math
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from sparta_tune import Mask, __version__, load
from sparta_tune.backends import cpu, open_device
from sparta_tune.jobs import cluster
from sparta_tune.jobs.results import Item
from sparta_tune.ops import Problem
from sparta_tune.store import Cache, read_lines
from sparta_tune.tuning import Settings, Tuner
from sparta_tune.tuning.tuner import OUT_OF_TIME
from tests.cli.helpers import mask_file
from tests.tuning.helpers import assert_right, inputs, stack, wait_for

distributed = pytest.importorskip("distributed")
LAYERS = 10


@pytest.fixture
def scheduler():
    local = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp://"}
    with distributed.LocalCluster(n_workers=0, **local) as made:
        yield made


@contextlib.contextmanager
def worker(address, cache, **env):
    """With a cache of its own, and with one OpenMP thread, as Dask starts them."""
    command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--host", "127.0.0.1"]
    command += ["--no-nanny", "--nthreads", "1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    env |= {"SPARTA_TUNE_CACHE": cache, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "TMPDIR": os.getcwd()}
    with subprocess.Popen(command, env=os.environ | env, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_two_workers_with_no_shared_cache_lose_nothing_when_one_is_killed(cli, scheduler, offer, two_threads):
    offer("native")
    address, marker = scheduler.scheduler_address, Path("hung").absolute()
    command = "tune", *map(mask_file, range(LAYERS)), "--rows", 8, "--scheduler", address, "--json"
    hanging = {"TEST_FAMILIES": "hangs", "TEST_HANG_MARKER": str(marker), "SPARTA_TUNE_HANG_SECONDS": "600"}
    with worker(address, "first", **hanging) as doomed, worker(address, "second"):
        wait_for(lambda: len(scheduler.scheduler.workers) == 2)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            killed = pool.submit(lambda: (wait_for(marker.exists), doomed.kill()))
            ran = cli(*command)
        killed.result()
        assert (ran.json["tuned"], ran.json["trials"], len(scheduler.scheduler.workers)) == (
            LAYERS,
            LAYERS,
            1,
        )

        shutil.rmtree("second")
        again = cli(*command).json
        assert (again["cached"], again["trials"]) == (LAYERS, 0)

    (log,) = Path("tuning_logs").iterdir()
    assert len(list(read_lines(log, "winner"))) == LAYERS
    assert all(winner.key["threads"] == 2 and Cache().binary(winner.binary) for winner in Cache().winners())
    model = stack(LAYERS)
    assert {layer.kernel for layer in load(model, inputs(), strict=True).layers} == {"native"}
    assert_right(model)


def folder_with(files):
    for name, text in files.items():
        Path("site", name).parent.mkdir(parents=True, exist_ok=True)
        Path("site", name).write_text(text)
    return os.pathsep.join([os.path.abspath("site"), *sys.path])


OTHER_RELEASE = {
    "sparta_tune/__init__.py": "__version__ = '0.1.0'",
    "sparta_tune/jobs/__init__.py": "",
    "sparta_tune/jobs/cluster.py": "def serve_request(pickled): open('served', 'w')",
}


def test_a_worker_of_another_release_is_refused_whenever_it_joins(cli, scheduler):
    address = scheduler.scheduler_address
    command = "tune", mask_file(), "--rows", 8, "--scheduler", address
    with contextlib.ExitStack() as stack, concurrent.futures.ThreadPoolExecutor() as pool:
        late = worker(address, "cache", PYTHONPATH=folder_with(OTHER_RELEASE))
        pool.submit(lambda: (wait_for(lambda: scheduler.scheduler.tasks), stack.enter_context(late)))
        lines = [cli(*command, status=2).err.splitlines()[-1], cli.refuses(*command)]
    assert all(f"has sparta_tune 0.1.0, and this machine has {__version__}" in line for line in lines)
    assert not Path("served").exists() and not list(Cache().winners())


def test_a_worker_does_not_read_the_request_of_another_release():
    with pytest.raises(ValueError, match=f"has sparta_tune {__version__}, and the job has 0.1.0"):
        cluster.serve_request(b"not a pickle", "0.1.0")


CLOCKS_A_DAY_AHEAD = """
import time
wall, steady = time.time, time.monotonic
time.time = lambda: wall() + 86400
def monotonic(): return steady() + 86400
monotonic.__module__ = "time"
time.monotonic = monotonic
"""


def test_a_budget_holds_on_a_worker_whose_clocks_differ(cli, scheduler):
    address = scheduler.scheduler_address
    with worker(address, "cache", PYTHONPATH=folder_with({"sitecustomize.py": CLOCKS_A_DAY_AHEAD})):
        ran = cli("tune", mask_file(), "--rows", 8, "--scheduler", address, "--time-budget", 600, "--json")
    assert ran.statuses == [("mask0.npz", "tuned")]


def test_time_in_the_queue_counts_against_the_budget(serve):
    assert serve(seconds=-1).outcome.reason == OUT_OF_TIME


def test_with_no_worker_the_job_says_so_and_ends_with_its_budget(cli, scheduler, monkeypatch):
    monkeypatch.setattr(cluster, "_GRACE_SECONDS", 0)
    options = "--scheduler", scheduler.scheduler_address, "--time-budget", 0.5, "--json"
    ran = cli("tune", mask_file(), "--rows", "1,8", *options)
    assert ran.json["left"] == 2 and "waiting for a worker" in ran.err


def test_a_scheduler_that_goes_away_fails_the_job_and_does_not_hang_it(cli, scheduler):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(lambda: (wait_for(lambda: scheduler.scheduler.tasks), scheduler.close()))
        line = cli("tune", mask_file(), "--rows", 8, "--scheduler", scheduler.scheduler_address, status=2).err
    assert "lost the scheduler" in line.splitlines()[-1] and "Traceback" not in line


def test_an_unreachable_scheduler_gets_one_line(cli, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        line = cli.refuses("tune", mask_file(), "--rows", 8, "--scheduler", address)
    assert f"cannot reach a Dask scheduler at {address}" in line


def test_without_dask_the_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "sparta_tune[cluster]" in cli.refuses("tune", mask_file(), "--rows", 8, "--scheduler", "unused")


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """What a worker answers, in this process."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(cluster, "_scheduler_time", lambda: 1000.0)
    item = Item(
        "task", "layer", Problem("spmm", Mask.sliding_window(24, 2), torch.float32, 8), torch.device("cpu")
    )

    def serve(known=(), seconds=math.inf):
        request = cluster._Request(item, Settings(), torch.get_num_threads(), 1000 + seconds, list(known))
        return cluster.serve_request(pickle.dumps(request), __version__)

    return serve


def test_a_winner_is_keyed_by_the_hardware_that_measured_it(serve, monkeypatch, tmp_path):
    ours = serve().outcome.winner
    other = dataclasses.replace(open_device("cpu"), name="another CPU")
    monkeypatch.setattr(cpu, "open_device", lambda _: other)
    reply = serve(known=[ours])
    with Tuner(Cache(tmp_path / "submitter"), Settings()) as tuner:
        cluster._store(tuner, reply)
    assert reply.trials == 1
    assert [winner.key["device"] for winner in tuner.cache.winners()] == ["another CPU"]


def test_workers_of_one_machine_measure_in_turn_whatever_their_caches(serve, monkeypatch, tmp_path):
    search, meanwhile = cluster._search, []

    def while_another_asks(*arguments):
        assert not meanwhile, "the second worker did not wait"
        meanwhile.append(None)
        monkeypatch.setenv("SPARTA_TUNE_CACHE", str(tmp_path / "another"))
        meanwhile.append(serve(seconds=0.1))
        return search(*arguments)

    monkeypatch.setattr(cluster, "_search", while_another_asks)
    assert serve().outcome.winner and meanwhile[1].outcome.reason == OUT_OF_TIME
