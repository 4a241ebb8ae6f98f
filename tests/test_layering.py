"""Imports point down the architecture, and only the worker imports a compiler."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
ROOMS = [
    "shipping",
    "api",
    "fleet",
    "folders",
    "pretrained",
    "compressing",
    "reports",
    "fusion",
    "judging",
    "binding",
    "report",
    "layers",
    "samples",
]
LAYERS = [
    *["cli", "jobs", "exporting", "optimizing", "sparsify", "pruning", *(f"model.{room}" for room in ROOMS)],
    *["checkpoints", "graph", "nn", "runtime", "tuning", "store", "kernels", "families", "backends"],
    *["ops", "sparsifiers", "masks", "torch_internals", "released_paths"],
]


def modules():
    paths = [*ROOT.glob("sparta_tune/**/*.py"), *ROOT.glob("kernels/**/*.py")]
    names = (
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("sparta_tune.") for path in paths
    )
    return {
        f"sparta_tune.{name}".removesuffix(".__init__"): path for name, path in zip(names, paths, strict=True)
    }


def imports(module, path):
    """Relative ones count, and those inside functions. The package itself offers its names lazily."""
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text())) if module != "sparta_tune" else ():
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


MODULES = modules()
GRAPH = {
    module: {name if name in MODULES else name.rpartition(".")[0] for name in imports(module, path)}
    & MODULES.keys()
    for module, path in MODULES.items()
}


def depth(module):
    module = "sparta_tune.model.shipping" if module == "sparta_tune.model" else module
    return next(i for i, layer in enumerate(LAYERS) if f"{module}.".startswith(f"sparta_tune.{layer}."))


def test_imports_point_down():
    pairs = [(one, other) for one, others in GRAPH.items() for other in others - {"sparta_tune"}]
    assert [(one, other) for one, other in pairs if depth(other) < depth(one)] == []


def test_no_modules_import_each_other_in_a_circle():
    assert "sparta_tune.kernels.cpu.conv.direct_kernel" in GRAPH["sparta_tune.kernels.cpu.conv.direct"]
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(MODULES)  # a circle raises


def test_finding_the_families_imports_no_compiler():
    code = (
        "import sys; from sparta_tune.families import families; families('spmm', 'cpu'); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "sparta_tune.kernels.cpu.product.kernel" in loaded and not {"tvm", "xgboost"} & {*loaded}
