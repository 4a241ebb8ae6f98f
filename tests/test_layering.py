"""Imports point down the architecture, and only the worker imports a compiler."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
LAYERS = [
    *["cli", "jobs", "calibration", "model", "checkpoints", "graph", "nn", "runtime", "tuning", "store"],
    *["kernels", "families", "backends"],
    *["ops", "sparsify", "masks", "torch_internals", "released_paths"],
]


def imports(path, top_level=False):
    """Those that run: a name that a package offers lazily is imported for type checkers only."""
    tree = ast.parse(path.read_text())
    if path.name == "__init__.py":
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING:")]
    for node in tree.body if top_level else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def sources():
    for path in [*ROOT.glob("sparta_tune/**/*.py"), *ROOT.glob("kernels/**/*.py")]:
        parts = path.relative_to(ROOT).with_suffix("").parts
        layer = parts[parts[0] == "sparta_tune"]
        if not layer.startswith("__"):
            yield path, layer


def test_imports_point_down():
    upward = [
        (str(path), name)
        for path, layer in sources()
        for name in imports(path)
        if name.startswith("sparta_tune.") and name.split(".")[1] in LAYERS[: LAYERS.index(layer)]
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too."""
    paths = {}
    for path, _ in sources():
        parts = path.relative_to(ROOT).with_suffix("").parts
        name = ".".join(parts if parts[0] == "sparta_tune" else ("sparta_tune", *parts))
        paths[name.removesuffix(".__init__")] = path
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports(path)} - {module}
        for module, path in paths.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > len(paths)  # a circle raises


def test_compilers_are_imported_by_few_modules():
    importers = {
        path.relative_to(ROOT).as_posix()
        for path, _ in sources()
        if {name.split(".")[0] for name in imports(path, top_level=True)} & {"tvm", "xgboost"}
    }
    outside_tir = {
        name for name in importers if not re.fullmatch(r"kernels/cpu/(tir/.*|.*_kernel\.py)", name)
    }
    assert outside_tir == {"sparta_tune/backends/cpu/compiler.py", "sparta_tune/tuning/cost_model.py"}
