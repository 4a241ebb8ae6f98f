"""The public signatures and the command's flags, as plain JSON values."""

import dataclasses
import enum
import importlib
import inspect

import typer

MODULES = ["sparta_tune", "sparta_tune.nn", "sparta_tune.sparsify"]
NAMES = {
    "sparta_tune.families": ["Family", "Plan"],
    "sparta_tune.backends": ["Source", "Work"],
    "sparta_tune.backends.cpu": ["Cpu", "tir_source"],
    "sparta_tune.ops": ["Problem"],
    "sparta_tune.kernels.cpu.tir": ["block", "function", "let", "loop", "registers", "workers"],
}
"""What a kernel family outside the project is written against."""
UNDOCUMENTED = {"is_reconfigured"}
REQUIRED = "<required>"


def parameters(function):
    """`[name, kind, default]` for each."""
    return [
        [p.name, p.kind.name, REQUIRED if p.default is p.empty else _shown(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _shown(default):
    return getattr(default, "__name__", None) if inspect.isroutine(default) else repr(default)


def signatures():
    """The parameters of each public name, or None for one that is not called."""
    names = {module: importlib.import_module(module).__all__ for module in MODULES} | NAMES
    found = {}
    for module, members in names.items():
        for member in members:
            found |= _described(f"{module}.{member}", getattr(importlib.import_module(module), member))
    return found


def _described(name, value):
    if isinstance(value, enum.EnumType):
        return {f"{name}.{member.name}": None for member in value}
    if not inspect.isclass(value):
        return {name: parameters(value) if inspect.isfunction(value) else None}
    found = {name: parameters(value)}
    if dataclasses.is_dataclass(value):
        found |= {f"{name}.{field.name}": None for field in dataclasses.fields(value)}
    ours = [base for base in value.__mro__ if base.__module__.startswith("sparta_tune")]
    for member in sorted(
        {member for base in ours for member in vars(base) if member[0] != "_"} - UNDOCUMENTED
    ):
        attribute = getattr(value, member)
        is_method = inspect.isroutine(attribute) and callable(attribute)
        found.setdefault(f"{name}.{member}", parameters(attribute) if is_method else None)
    return found


def flags():
    """Each command's arguments and flags, in the form of parameters: a flag is a keyword."""
    from sparta_tune.cli.main import app

    def walk(name, command):
        yield name, [row for parameter in command.params for row in _flag(parameter)]
        for word, inner in getattr(command, "commands", {}).items():
            yield from walk(f"{name} {word}", inner)

    return dict(walk("sparta-tune", typer.main.get_command(app)))


def _flag(parameter):
    default = REQUIRED if parameter.required else repr(parameter.default)
    if parameter.param_type_name == "argument":
        return [[parameter.name + "..." * (parameter.nargs != 1), "POSITIONAL_ONLY", default]]
    takes = "" if parameter.is_flag else " VALUE" + "..." * parameter.multiple
    return [[spelling + takes, "KEYWORD_ONLY", default] for spelling in parameter.opts]


def breaks(released, present):
    """How a call that was written against the `released` parameters can fail, or change its meaning."""
    found = []
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(present)}
    for place, (name, kind, default) in enumerate(released):
        if name not in now:
            found.append(f"{name} is gone")
            continue
        new_place, new_kind, new_default = now.pop(name)
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            found.append(f"{name} became {new_kind}")
        elif "POSITIONAL" in kind and new_place != place:
            found.append(f"{name} moved")
        if default not in (REQUIRED, new_default):
            found.append(f"{name}'s default went from {default} to {new_default}")
    return found + [
        f"{name} is new, and has no default"
        for name, (_, kind, default) in now.items()
        if default == REQUIRED and not kind.startswith("VAR_")
    ]
