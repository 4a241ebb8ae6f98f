"""The cache and the worker, from other Python processes."""

from sparta_tune.store import Cache
from tests.tuning.helpers import finish, start

PRELUDE = "import sys, torch, sparta_tune\nfrom tests.tuning.helpers import assert_right, inputs, pruned\n"

KEEPS_WINNERS = (
    "import sparta_tune.model.judging.audit\nsparta_tune.model.judging.audit._SLOWER = float('inf')\n"
)
"""The test families win by a clock of their own, and not in the model."""


def test_four_processes_of_a_script_with_no_main_guard_tune_one_mask_into_one_folder(tmp_path, cache_dir):
    script = tmp_path / "script.py"
    script.write_text(
        PRELUDE + KEEPS_WINNERS + "import os\n"
        "tune, children = sparta_tune.tune, []\n"
        "for _ in range(2):  # four processes for the price of one import\n"
        "    children = [*children, child] if (child := os.fork()) else []\n"
        "layer = pruned()\n"
        "report = tune(layer, inputs())\n"
        "assert_right(layer)\n"
        "os.write(1, f'{report.layers[0].kernel} {report.trials},'.encode())\n"
        "for child in children: os.waitpid(child, 0)\n"
    )
    assert sorted(finish(start(script)).split(",")[:-1]) == ["good 0"] * 3 + ["good 1"]
    assert [winner.family for winner in Cache().winners()] == ["good"]
    assert len(list(cache_dir.glob("winners/*/*"))) == 1


def test_tuning_works_from_a_notebook_like_thread_after_importing_transformers(offer):
    offer("native")
    code = (
        PRELUDE
        + KEEPS_WINNERS
        + (
            "import concurrent.futures, contextlib, io, transformers\n"
            "with contextlib.suppress(ImportError): import triton\n"
            "# As in a notebook: no script file, and streams with no file descriptor.\n"
            "sys.stdout = sys.stderr = io.StringIO()\n"
            "call = concurrent.futures.ThreadPoolExecutor().submit\n"
            "report = call(sparta_tune.tune, pruned(), inputs(), progress=True).result()\n"
            "print(report.layers[0].kernel, {'tvm', 'xgboost'} & set(sys.modules), file=sys.__stdout__)\n"
        )
    )
    assert finish(start("-c", code)) == "native set()\n"
