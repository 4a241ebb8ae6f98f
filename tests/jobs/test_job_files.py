"""`sparta-tune run`: reading a job file, and running its tasks."""

import codecs
import errno
import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import sparta_tune
from sparta_tune import Mask, load
from sparta_tune.jobs.spec import read_job
from sparta_tune.jobs.tasks import items
from sparta_tune.model.binding.survey import Survey
from sparta_tune.store import Cache, digest
from sparta_tune.tuning import Tuner
from tests.cli.helpers import mask_file
from tests.tuning.helpers import ROOT, inputs, is_running, pruned, stack, start, wait_for

GOOD = '[[task]]\nfiles = "mask0.npz"\nrows = 8\n'
OPERATOR = '[[task]]\nmask = "mask0.npz"\n'
FACTORIES = """
from tests.tuning.helpers import inputs, stack
def model():
    print("loading")
    return stack(2), inputs()
def raises(): raise RuntimeError("no weights\\ntoday")
def exits(): raise SystemExit(3)
def alone(): return stack(1)
number = 3
"""


@pytest.fixture
def job(cli):
    """Writes job.toml, beside a mask and a module of factories."""
    mask_file()
    Path("factories.py").write_text(FACTORIES)

    def write(text):
        Path("job.toml").write_text(text, "utf-8")
        return "job.toml"

    yield write
    sys.modules.pop("factories", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[task]]\nfiles = "mask0.npz"\nrow = 8', "task 2, row: unknown key (did you mean rows?)"),
        ('[[task]]\nfiles = "mask0.npz"', "task 2, rows: this key is missing"),
        ('[[task]]\nfiles = "mask0.npz"\nrows = ["8"]', "task 2, rows: input should be a valid integer"),
        ('[[task]]\nfiles = "absent.npz"\nrows = 8', "task 2, files: there is no file 'absent.npz'"),
        ('[[task]]\nfile = "mask0.npz"', "task 2: expected exactly one of the keys files, operator, factory"),
        ("threads = 2", "task 1, threads: unknown key (it is a setting of the job"),
        ("[[tasks]]", "tasks: unknown key (did you mean task?)"),
        ('[[task]]\nfactory = "absent:model"', "task 2, factory: cannot import absent:model"),
        ('[[task]]\nfactory = "factories.model"', "task 2, factory: expected module:function"),
        ('[[task]]\nfactory = "factories:number"', "is not a function"),
        (OPERATOR + 'operator = "conv"\nshapes = [[1]]', "task 2, operator: input should be"),
        (OPERATOR + 'operator = "attention"\nshapes = [[1]]', "shapes has 1 entries, and attention takes 3"),
        (OPERATOR + 'operator = "softmax"\nshapes = [[1]]\nscale = 2', "scale does not apply to softmax"),
        (OPERATOR + 'operator = "matmul"\nshapes = [[1], [1]]', "masked is None, expected one of 'a'"),
        (OPERATOR + 'operator = "attention"\nshapes = [[8], [8], [8]]', "each must be [batch, heads"),
        ('[[task]]\nfiles = "~nobody-here/m.npz"\nrows = 8', "there is no file '~nobody-here/m.npz'"),
        ("dtype = float32", "(at line 4, column 9)"),
        ('[[task]]\nfiles = "masks\\mask0.npz"', "'single quotes'"),
    ],
)
def test_a_fault_anywhere_is_named_before_any_work(cli, job, text, message):
    line = cli.refuses("run", job(GOOD + text))
    assert "job.toml" in line and message in line
    assert not list(Cache().winners()) and not Path("tuning_logs").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "task: this key is missing"),
        ("max_trial = 3\n" + GOOD, "max_trial: unknown key (did you mean max_trials?)"),
        ("version = 2\n" + GOOD, "version is 2, and this release reads version 1"),
        (GOOD.replace("[[task]]", "[task]"), "task: start each task with [[task]]"),
    ],
)
def test_a_fault_in_the_settings_is_named(cli, job, text, message):
    assert message in cli.refuses("run", job(text))


def test_a_missing_job_file(cli):
    assert "absent.toml: No such file" in cli.refuses("run", "absent.toml")


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_a_file_saved_on_windows_with_paths_relative_to_it(cli, mark, encoding):
    Path("jobs/masks").mkdir(parents=True)
    mask_file(name="jobs/masks/größe.npz")
    text = "logs = 'logs'\r\n[[task]]\r\nfiles = ['masks\\größe.npz']\r\nrows = [8]\r\n"
    Path("jobs/job.toml").write_bytes(mark + text.encode(encoding))
    assert cli("run", "jobs/job.toml", "--json").statuses == [("jobs/masks/größe.npz", "tuned")]
    assert len(list(Path("jobs/logs").glob("*.jsonl"))) == 1


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-32", "cp1252"])
def test_a_file_whose_encoding_would_be_a_guess_is_refused(cli, encoding):
    Path("job.toml").write_bytes(f"# größe\n{GOOD}".encode(encoding))
    assert "save it as UTF-8" in cli.refuses("run", "job.toml")


def test_options_override_the_file_and_check_does_no_work(cli, job):
    read = cli("run", job("max_trials = 5\nthreads = 1\n" + GOOD), "--max-trials", 2, "--check").json
    assert read == {"max_trials": 2, "threads": 1, "task": [{"files": ["mask0.npz"], "rows": [8]}]}
    assert not list(Cache().winners())


def test_failing_tasks_set_the_status_and_stop_no_other(cli, job):
    tasks = [f'[[task]]\nfactory = "factories:{name}"\n' for name in ("raises", "exits", "alone", "model")]
    tasks.insert(0, OPERATOR + 'name = "odd"\noperator = "softmax"\nshapes = [[5, 5]]\n')
    ran = cli("run", job("".join(tasks)), "--json", status=1)
    assert [status for _, status in ran.statuses] == ["failed"] * 4 + ["tuned"] * 2
    assert [name for name, _ in ran.statuses[4:]] == ["model/0", "model/1"]
    errors = ran.err.splitlines()
    assert errors[0].startswith("sparta-tune: failed odd: ") and "(5, 5)" in errors[0]
    assert errors[1] == "sparta-tune: failed task 2: RuntimeError: no weights today"
    assert "expected (model, sample_inputs)" in errors[3]
    assert [layer.kernel for layer in load(stack(2), inputs(), strict=True).layers] == ["good"] * 2


def test_a_problem_whose_every_candidate_broke_is_a_failure(cli, job, offer):
    offer("wrong")
    assert "rejected 1 as wrong" in cli.refuses("run", job(GOOD), status=1)


def test_the_json_document(cli, job):
    document = cli("run", job(GOOD), "--json").json
    (result,), (winner,) = document.pop("results"), Cache().winners()
    counts = {"tuned": 1, "cached": 0, "skipped": 0, "left": 0, "failed": 0}
    assert document == {"format": 1, **counts, "trials": 1, "interrupted": False}
    problem = {"task": "task 1", "name": "mask0.npz", "op": "spmm", "rows": 8, "sparsity": 0.75}
    outcome = {"status": "tuned", "reason": "", "kernel": "good", "config": {}, "trials": 1}
    outcome |= {
        "allowed_precision": None,
        "precision": None,
        "error": None,
        "precisions": {},
        "quality": None,
    }
    assert result == problem | outcome | {"dense_ms": 20, "tuned_ms": 5, "winner": digest(winner.key)}


def modules(mask):
    sparse, qkv = sparta_tune.nn, [[2, 3, 24, 8]] * 3
    yield 'operator = "linear"', [[5, 24]], sparse.SparseLinear(pruned())
    linear = sparse.SparseLinear(nn.Linear(24, 7), input_mask=mask)
    yield 'operator = "linear"\nmasked = "input"\nout_features = 7', [[24, 24]], linear
    yield 'operator = "softmax"', [[3, 24, 24]], sparse.SparseSoftmax(nn.Softmax(-1), mask)
    matmul = sparse.SparseMatMul(out_mask=mask, transpose_b=True)
    yield 'operator = "matmul"\nmasked = "out"\ntranspose_b = true', [[3, 24, 8]] * 2, matmul
    yield 'operator = "attention"', qkv, sparse.SparseAttention(mask)


@pytest.mark.parametrize("backward", [False, True])
def test_an_operator_poses_the_problems_that_its_module_does(job, backward):
    for keys, shapes, module in modules(Mask.load("mask0.npz")):
        path = Path(job(f"{OPERATOR}{keys}\nshapes = {shapes}\nbackward = {json.dumps(backward)}"))
        tensors = [torch.randn(shape, requires_grad=backward) for shape in shapes]
        expected = {task.problem for task in Survey(module, tensors, None, (), backward).tasks}
        assert expected and {item.problem for item in items(read_job(path), Path())} == expected


def test_the_example_job_is_valid():
    assert len(read_job(ROOT / "examples/job.toml").task) == 2


def test_ctrl_c_keeps_what_is_finished_and_still_prints_json(cli, job, monkeypatch):
    solve = Tuner.solve

    def interrupted(tuner, *args, **kwargs):
        if tuner.trials:
            raise KeyboardInterrupt
        return solve(tuner, *args, **kwargs)

    monkeypatch.setattr(Tuner, "solve", interrupted)
    ran = cli("run", job(GOOD.replace("8", "[1, 8]")), "--json", status=130)
    assert (ran.json["tuned"], ran.json["interrupted"], len(list(Cache().winners()))) == (1, True, 1)
    assert "run the same command to resume" in ran.err


def test_a_job_killed_while_it_measures_resumes_with_no_stale_lock_and_no_repeats(cli, job, offer):
    files = [mask_file(0), mask_file(1), mask_file(2, outs=13), mask_file(3)]
    path, marker = job(f'algo = "grid"\n[[task]]\nfiles = {files}\nrows = 8'), Path("hung").absolute()
    hanging = {"TEST_FAMILIES": "good,hangs_last", "TEST_HANG_MARKER": str(marker)}
    process = start("-m", "sparta_tune.cli", "run", path, **hanging)
    try:
        worker = wait_for(lambda: marker.exists() and marker.read_text())
    finally:
        process.kill()
        process.communicate()
    wait_for(lambda: not is_running(worker))
    ran = cli("run", path, "--json")
    assert [status for _, status in ran.statuses] == ["cached", "cached", "tuned", "tuned"]
    assert ran.json["trials"] == 2
    assert cli("report", "tuning_logs").out == "wrote 5 searches to report.html\n"


def test_a_cache_that_fills_up_fails_the_job(cli, job, monkeypatch):
    def full(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("sparta_tune.store.cache.write_atomically", full)
    with pytest.warns(UserWarning, match="No space left"):
        assert "1 entries could not be written" in cli("run", job(GOOD), status=1).err
