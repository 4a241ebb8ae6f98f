"""The one command for a GPU machine."""

import json
import sys
import time

import pytest
import torch

from benchmarks import gpu_check


@pytest.mark.parametrize(
    ("script", "seconds", "status"),
    [
        ("print('3 passed, 1 skipped')", 60, "passed"),
        ("print('4 skipped')", 60, "skipped"),
        ("print('1 failed, 3 passed'); exit(1)", 60, "failed"),
        ("import time; time.sleep(60)", 0.2, "out of time"),
    ],
)
def test_a_stage_passes_only_if_something_ran(script, seconds, status):
    assert gpu_check.run([sys.executable, "-c", script], time.monotonic() + seconds)["status"] == status


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_with_no_time_and_no_gpu_the_file_says_so(tmp_path):
    with pytest.raises(SystemExit, match="True"):
        gpu_check.main(tmp_path / "results.json", seconds=0)
    results = json.loads((tmp_path / "results.json").read_text())
    assert "finds no GPU" in results["machine"]["unavailable"]
    assert set(results["stages"]) == {*gpu_check.TOOLS, "tests 1", "benchmark"}
    assert results["stages"]["benchmark"]["status"] == "out of time"
