"""What a job asks for, from a TOML file or from the command line. All of it is checked before any work."""

import contextlib
import difflib
import os
import pkgutil
import re
import sys
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import pydantic
from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, PositiveInt, Tag, ValidationInfo

from sparta_tune.checkpoints import CHECKPOINT_SUFFIXES
from sparta_tune.checkpoints.folders import checkpoint_files
from sparta_tune.jobs.text_files import read_start
from sparta_tune.masks.files import SUFFIXES
from sparta_tune.ops import PRECISIONS

VERSION = 1
MOST_ROWS = 1 << 24
_LARGEST_FILE = 1 << 24
_FORMS = {"device": "cpu, cuda or cuda:N", "factory": "module:function"}


def _path(text: Any, info: ValidationInfo) -> Path:
    """Relative to the job file, with either kind of slash."""
    if not isinstance(text, str | Path):
        raise ValueError(f"expected a path in quotes, found {text!r}")
    assert info.context
    path = text if isinstance(text, Path) else Path(text.replace("\\", "/"))
    return Path(info.context["folder"], os.path.expanduser(path))  # Path's own raises at an unknown user


def _model_name(text: Any, info: ValidationInfo) -> str:
    """A folder, or else a name on the hub."""
    if (path := _path(text, info)).is_dir() and text:
        return str(path)
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", str(text)) or path.exists():
        raise ValueError(f"{str(text)!r} is neither a model's folder nor a name on the hub")
    return str(text)


def _existing(path: Path) -> Path:
    if not path.exists():
        raise ValueError(f"there is no file {str(path)!r}")
    return path


def _file(path: Path, suffixes: tuple[str, ...]) -> Path:
    if not _existing(path).name.lower().endswith(suffixes):
        raise ValueError(f"{str(path)!r} is not a supported file: expected one of {', '.join(suffixes)}")
    return path


def _input_file(path: Path) -> Path:
    if path.is_dir():
        checkpoint_files(path)
        return path
    return _file(path, SUFFIXES + CHECKPOINT_SUFFIXES)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _precision(value: Any) -> Any:
    """TOML has no None, so it is spelt "full"."""
    named = value if isinstance(value, dict) else {"": value}
    for name, one in named.items():
        if one not in (*PRECISIONS, "full", None):
            hint = '; put a name with dots in "quotes"' * isinstance(one, dict)
            where = f" for {name!r}" * bool(name)
            raise ValueError(f"expected {', '.join(PRECISIONS)} or full{where}, found {one!r:.60}{hint}")
    plain = {name: None if one == "full" else one for name, one in named.items()}
    return plain if isinstance(value, dict) else plain[""]


AnyPath = Annotated[Path, BeforeValidator(_path)]
MaskFile = Annotated[AnyPath, AfterValidator(lambda path: _file(path, SUFFIXES))]
InputFiles = Annotated[list[Annotated[AnyPath, AfterValidator(_input_file)]], BeforeValidator(_listed)]
Rows = Annotated[list[Annotated[int, Field(gt=0, le=MOST_ROWS)]], BeforeValidator(_listed)]
Patterns = Annotated[list[str], BeforeValidator(_listed)]
Shape = Annotated[list[PositiveInt], Field(min_length=1)]
Dtype = Literal["float32", "float16", "bfloat16", "float64"]
Device = Annotated[str, Field(pattern=r"^(cpu|cuda|cuda:[0-9]{1,2})$")]
ModelName = Annotated[str, BeforeValidator(_model_name)]


class _Table(pydantic.BaseModel, extra="forbid", strict=True, frozen=True):
    pass


class _Task(_Table, frozen=True):
    name: str = ""
    backward: bool = False
    precision: Annotated[str | dict[str, str | None] | None, BeforeValidator(_precision)] = None


class _PlacedTask(_Task, frozen=True):
    dtype: Dtype | None = None
    device: Device = "cpu"
    tf32: bool = False


class FilesTask(_PlacedTask, frozen=True):
    """Linear layers, from mask files and checkpoints."""

    files: Annotated[InputFiles, Field(min_length=1)]
    rows: Annotated[Rows, Field(min_length=1)]
    transposed: bool = False
    include: Patterns = ["*"]
    exclude: Patterns = []


_OPERATORS = {
    "linear": (1, {"masked"}),
    "softmax": (1, {"dim", "temperature", "compressed"}),
    "matmul": (2, {"masked", "transpose_a", "transpose_b", "compressed"}),
    "attention": (3, {"scale", "key_mask"}),
}
"""Each operator's number of inputs, and the keys that apply to it."""
_MASKED = {"linear": ("weight", "input", "output"), "matmul": ("a", "b", "out")}


class OperatorTask(_PlacedTask, frozen=True):
    """One sparse module, with a mask and the shapes of its inputs."""

    operator: Literal["linear", "softmax", "matmul", "attention"]
    mask: MaskFile
    shapes: list[Shape]
    masked: str | None = None
    out_features: PositiveInt | None = None
    transpose_a: bool = False
    transpose_b: bool = False
    compressed: bool = False
    dim: int = -1
    temperature: pydantic.PositiveFloat = 1.0
    scale: pydantic.FiniteFloat | None = None
    key_mask: bool = False

    @pydantic.model_validator(mode="after")
    def _suits_the_operator(self) -> "OperatorTask":
        inputs, own = _OPERATORS[self.operator]
        if len(self.shapes) != inputs:
            raise ValueError(f"shapes has {len(self.shapes)} entries, and {self.operator} takes {inputs}")
        if self.operator == "attention" and any(len(shape) != 4 for shape in self.shapes):
            raise ValueError(f"shapes is {self.shapes}, and each must be [batch, heads, length, dim]")
        if stray := self.model_fields_set & set().union(*(keys for _, keys in _OPERATORS.values())) - own:
            raise ValueError(f"{min(stray)} does not apply to {self.operator}")
        if isinstance(self.precision, dict):
            raise ValueError("precision is a table of layers, and an operator has none: give one precision")
        choices = _MASKED.get(self.operator)
        if choices and self.masked not in choices and (self.masked or self.operator == "matmul"):
            raise ValueError(f"masked is {self.masked!r}, expected one of {', '.join(map(repr, choices))}")
        if (self.masked == "input") != (self.out_features is not None):
            raise ValueError('out_features goes with masked = "input", and only with that')
        return self


class WholeTask(_Task, frozen=True):
    """One that builds the model itself."""

    rows: Rows = []
    max_error: Annotated[float, Field(ge=0)] | None = None
    fuse: bool = False
    skip_padding: bool = False


class ModelTask(WholeTask, frozen=True):
    """A Hugging Face text model, on `rows` tokens at a time."""

    model: ModelName
    rows: Annotated[Rows, Field(min_length=1)]
    tokens: PositiveInt = 128
    dtype: Dtype | None = None
    device: Device = "cpu"


class FactoryTask(WholeTask, frozen=True):
    """A model and its sample inputs, which a function of no arguments returns."""

    factory: Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")]

    @pydantic.field_validator("factory")
    @classmethod
    def _is_importable(cls, name: str, info: ValidationInfo) -> str:
        assert info.context
        try:
            with imported(name, info.context["folder"]) as found:
                is_function = callable(found)
        except (Exception, SystemExit) as error:
            raise ValueError(f"cannot import {name}: {type(error).__name__}: {error}") from error
        if not is_function:
            raise ValueError(f"{name} is not a function")
        return name


class OptimizeTask(_Table, frozen=True):
    """From a dense Hugging Face text model and files of text to a saved folder."""

    name: str = ""
    optimize: ModelName
    text: Annotated[
        list[Annotated[AnyPath, AfterValidator(_existing)]], BeforeValidator(_listed), Field(min_length=1)
    ]
    out: AnyPath
    keep: Annotated[float, Field(gt=0, le=1)] = 0.99
    time_budget: Annotated[pydantic.FiniteFloat, Field(gt=0)] = 900
    precision: Annotated[str | None, BeforeValidator(_precision)] = "int8"
    columns: Annotated[Patterns, Field(max_length=2)] = []
    label: str | None = None
    skip_padding: bool = False
    device: Device = "cpu"


Task = FilesTask | OperatorTask | FactoryTask | ModelTask | OptimizeTask
_KINDS = ("files", "operator", "factory", "model", "optimize")


def _kind(table: Any) -> str | None:
    keys = vars(table) if isinstance(table, _Table) else table  # it is asked when a job is printed, too
    named = [kind for kind in _KINDS if isinstance(keys, dict) and kind in keys]
    return named[0] if len(named) == 1 else None


class Job(_Table, frozen=True):
    version: Literal[1] = 1
    algo: Literal["xgboost", "random", "grid"] = "xgboost"
    max_trials: PositiveInt | None = None
    time_budget: Annotated[float, Field(ge=0)] | None = None
    threads: Annotated[int, Field(gt=0, le=1024)] | None = None
    force: bool = False
    cache_dir: AnyPath | None = None
    logs: AnyPath = Path("tuning_logs")
    task: Annotated[
        list[
            Annotated[
                Annotated[FilesTask, Tag("files")]
                | Annotated[OperatorTask, Tag("operator")]
                | Annotated[FactoryTask, Tag("factory")]
                | Annotated[ModelTask, Tag("model")]
                | Annotated[OptimizeTask, Tag("optimize")],
                Discriminator(_kind),
            ]
        ],
        Field(min_length=1),
    ]


@contextlib.contextmanager
def imported(name: str, folder: Path) -> Iterator[Callable[[], Any]]:
    """The user's `module:function`. Meanwhile, modules beside the job import, and prints go to stderr."""
    sys.path.insert(0, entry := str(folder.absolute()))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield pkgutil.resolve_name(name)
    finally:
        sys.path.remove(entry)


def make_job(table: dict[str, Any], folder: Path, in_file: bool = False) -> Job:
    """Raises a `ValueError` that names each bad key: as a path into the file, or else as an option."""
    try:
        return Job.model_validate(table, context={"folder": folder})
    except pydantic.ValidationError as error:
        # A misspelt key also leaves one missing, and is the better thing to read first.
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ValueError("; ".join(_explain(fault, in_file) for fault in faults[:3]) + more) from None


def read_job(path: Path, in_tasks: dict[str, Any] | None = None, **overrides: Any) -> Job:
    """`overrides` replace the file's settings, and `in_tasks` the keys of each of its tasks."""
    if path.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"{path} is larger than a job file may be ({_LARGEST_FILE >> 20} MiB)")
    text = read_start(path, _LARGEST_FILE)
    try:
        table = tomllib.loads(text)
    except ValueError as error:
        hint = "; put a path with backslashes in 'single quotes'" if "\\" in text else ""
        raise ValueError(f"{path} is not a TOML file: {error}{hint}") from None
    if table.get("version", VERSION) != VERSION:
        raise ValueError(f"{path}: version is {table['version']!r}, and this release reads version {VERSION}")
    for task in table["task"] if isinstance(table.get("task"), list) else ():
        if isinstance(task, dict):
            task |= in_tasks or {}
    try:
        return make_job(table | overrides, path.parent, in_file=True)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _explain(fault: Any, in_file: bool) -> str:
    place, keys = list(fault["loc"]), Job.model_fields
    if place[0] == "task" and len(place) > 2:
        keys = get_args(Task)[_KINDS.index(place[2])].model_fields
        del place[2]
    names = [part for part in place if isinstance(part, str)]
    if fault["type"] == "extra_forbidden":
        close = difflib.get_close_matches(names[-1], keys, n=1)
        what = "unknown key" + (f" (did you mean {close[0]}?)" if close else "")
        if names[-1] in Job.model_fields:
            what = "unknown key (it is a setting of the job, and goes above the first task)"
        elif len(place) == 1 and names[-1] in FactoryTask.model_fields:
            what = "unknown key (it goes in a task)"
        elif names[-1] == "max_error":
            what = "only a factory's model has outputs to judge"
        elif names[-1] in ("fuse", "skip_padding"):
            what = "only a factory's model has a graph to fuse"
    elif fault["type"] == "list_type" and place == ["task"]:
        what = "start each task with [[task]], in double brackets"
    elif fault["type"] == "string_pattern_mismatch":
        what = f"expected {_FORMS[names[-1]]}, found {fault['input']!r:.60}"
    elif fault["type"] == "union_tag_not_found":
        found = ", ".join(fault["input"]) if isinstance(fault["input"], dict) else repr(fault["input"])
        what = f"expected exactly one of the keys {', '.join(_KINDS)}; found {found or 'no key'}"
    elif fault["type"] == "missing":
        what = "this key is missing"
    elif fault["type"] == "value_error":
        what = str(fault["ctx"]["error"])
    else:
        what = f"{fault['msg'][0].lower()}{fault['msg'][1:]}, found {fault['input']!r:.60}"
    if not in_file:
        return (
            what
            if names[-1] in ("files", "model", "optimize")
            else f"--{names[-1].replace('_', '-')}: {what}"
        )
    where = f"task {place[1] + 1}" if place[0] == "task" and len(place) > 1 else ""
    return f"{', '.join(filter(None, [where, *names[bool(where) :]]))}: {what}"
