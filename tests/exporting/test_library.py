"""One int8 export, served in every way. The cases are one test, so that one process exports once."""

import concurrent.futures
import copy
import re
import sys
from collections import OrderedDict
from importlib import resources
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sparta_tune
from sparta_tune.backends import open_device
from sparta_tune.backends.cpu.formula import Formula
from sparta_tune.exporting.custom import Operator
from sparta_tune.kernels.cpu.chain.lowering import Cut
from sparta_tune.kernels.cpu.chain.tiling import _sharing
from tests.exporting.serving import (
    HEADERS,
    WITHOUT_TORCH,
    error,
    needs_header,
    output_of,
    readme_code,
    run,
    session,
)

HOSTILE = 'up */ "\n#error {{ 1 / 0 }}'


def exported(folder, targets):
    layers = OrderedDict({HOSTILE: nn.Linear(64, 96), "act": nn.GELU(), "down": nn.Linear(96, 32)})
    dense, x = nn.Sequential(layers).eval(), torch.randn(40, 64)
    sparta_tune.sparsify.prune(dense, 0.5)
    sparta_tune.tune(model := copy.deepcopy(dense), x, precision="int8", fuse=True, max_trials=1)
    return dense, sparta_tune.export(model, x, folder, targets=targets)


@pytest.mark.skipif("avx2" not in open_device("cpu").targets, reason="it needs AVX2")
@torch.no_grad()
def test_serving(tmp_path, monkeypatch, kernels_win):
    first, second = tmp_path / "first", tmp_path / "second"
    (dense, report), (other, _) = exported(first, ["avx2"]), exported(second, [])
    assert all(report.regions.values()) and b"#error" not in (first / "kernels.so").read_bytes()
    _int8_products_cannot_saturate(onnx.load(first / "model.onnx").graph)
    assert str(Path(__file__).parents[2]).encode() not in (first / "tuned.onnx").read_bytes()
    needed = re.findall(r"NEEDED.*\[(.*?)\.so", output_of(["readelf", "--dynamic", first / "kernels.so"]))
    assert {*needed} <= {"libc", "libm", "ld-linux-x86-64"}
    _rows_keep_to_themselves(first, dense)
    _threads_and_models_share_a_process({first: dense, second: other})
    _misfits_are_refused(first, second)
    _the_readme_runs(first, dense)
    x = torch.randn(70, 64)
    monkeypatch.setenv("SPARTA_TUNE_ISA", "avx2")
    assert error(run(session(first), {"input": x}), dense(x)) < 0.03
    monkeypatch.setenv("SPARTA_TUNE_ISA", "sse")
    with pytest.raises(Exception, match=r"lacks the instructions.*They need .*avx2\."):
        session(first)


def _int8_products_cannot_saturate(graph):
    names = [node.input[0] for node in graph.node if node.op_type == "DequantizeLinear"]
    weights = [onnx.numpy_helper.to_array(one).astype(int) for one in graph.initializer if one.name in names]
    assert len(weights) == 2 and all(100 < abs(w[::2] + w[1::2]).max() <= 128 for w in weights)


def _rows_keep_to_themselves(folder, dense):
    x = torch.randn(5, 64)
    for file in "model.onnx", "tuned.onnx":
        opened = session(folder, file)
        (found,) = run(opened, {"input": torch.cat([x, 1e6 * x, x * torch.nan])})
        assert error([found[:5]], dense(x)) < 0.03 and not found[10:].isfinite().any()
    assert run(opened, {"input": x[:0]})[0].shape == (0, 32)


def _threads_and_models_share_a_process(models):
    sessions = {folder: session(folder, libraries=list(models)) for folder in models}
    calls = [(folder, torch.randn(rows, 64)) for rows in range(1, 200, 3) for folder in models]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        found = pool.map(lambda call: run(sessions[call[0]], {"input": call[1]}), calls)
        assert max(error(y, models[folder](x)) for y, (folder, x) in zip(found, calls, strict=True)) < 0.04


def _misfits_are_refused(folder, other):
    for libraries in [other], []:
        with pytest.raises(Exception, match="needs_the_kernels_library_of_the_same_export"):
            session(folder, libraries=libraries)
    model = onnx.load(folder / "tuned.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "width"
    (node,) = (node for node in model.graph.node if node.domain)
    node.input[0] = "input"
    onnx.save(model, folder / "edited.onnx")
    with pytest.raises(Exception, match="another shape or type"):
        run(session(folder, "edited.onnx"), {"input": torch.randn(4, 32)})
    node.input[-1] = "short"
    model.graph.initializer.append(onnx.helper.make_tensor("short", onnx.TensorProto.UINT8, [64], [0] * 64))
    del model.graph.value_info[:]
    onnx.save(model, folder / "edited.onnx")
    with pytest.raises(Exception, match="another shape or type"):
        run(session(folder, "edited.onnx"), {"input": torch.randn(4, 64)})


def _the_readme_runs(folder, dense):
    code = WITHOUT_TORCH + readme_code(folder, "python").replace("[0])", "[0][0, 0])")
    found = [output_of([sys.executable, "-c", code], cwd=folder)]
    if HEADERS:
        (folder / "serve.c").write_text(readme_code(folder, "c"))
        library = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"))
        (folder / "libonnxruntime.so.1").symlink_to(library)
        output_of(
            ["cc", "serve.c", f"-I{HEADERS.parent}", library, "-Wl,-rpath,.", "-o", "serve"], cwd=folder
        )
        found.append(output_of(["./serve"], cwd=folder))
    assert list(map(float, found)) == pytest.approx([float(dense(torch.ones(64))[0])] * len(found), abs=0.02)


@needs_header
def test_the_glue_declares_what_the_real_header_does(tmp_path):
    glue = resources.files("sparta_tune.templates").joinpath("library.c.j2").read_text()
    places = re.findall(r"(\w+) = (\d+),", re.search(r"Places in OrtApi(.*?)};", glue, re.DOTALL)[1])
    struct = re.search(r"typedef struct {  /\* OrtCustomOp.*?CustomOp;", glue, re.DOTALL)[0]
    fields = re.findall(r"\*(\w+)[,;]", struct)
    facts = [f"offsetof(OrtApi, {name}) == 8 * {place}" for name, place in places]
    facts += [f"offsetof(OrtCustomOp, {name}) == offsetof(CustomOp, {name})" for name in fields]
    facts += ["offsetof(OrtApiBase, GetApi) == 0", "ORT_FAIL == 1 && ORT_INVALID_ARGUMENT == 2"]
    facts += ["INPUT_OUTPUT_REQUIRED == 0 && OrtMemTypeDefault == 0"]
    assert len(places) > 10 and len(fields) > 20
    lines = ["#include <stddef.h>", "#include <onnxruntime_c_api.h>", struct]
    (tmp_path / "facts.c").write_text("\n".join([*lines, *(f'_Static_assert({one}, "");' for one in facts)]))
    output_of(["cc", "-fsyntax-only", f"-I{HEADERS.parent}", tmp_path / "facts.c"])


@given(st.integers(1, 3000), st.integers(1, 96), st.sampled_from([1, 2, 4]), st.integers(1, 4))
def test_a_formula_says_what_the_same_code_makes_of_integers(rows, threads, vectors, parts):
    def value(formula):
        if not isinstance(formula, Formula):
            return formula
        operands = [value(one) for one in formula.operands]
        text = formula.text.replace("({0} ? {1} : {2})", "({1} if {0} else {2})").replace("&&", "and")
        return eval(text.replace("||", "or").format(*operands), names)

    names = {"rows": rows, "threads": threads, "quotient": int.__floordiv__}
    cut = Cut(vectors, parts, 768, 768)
    formulas = _sharing(Formula("rows"), Formula("threads"), cut, 16)
    assert tuple(map(value, formulas)) == _sharing(rows, threads, cut, 16)
    assert "quotient((-rows), 16LL)" in Operator("chain", []).in_c(formulas[0])
