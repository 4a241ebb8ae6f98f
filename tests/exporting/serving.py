"""Running an export as its users do."""

import functools
import re
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch

from sparta_tune.model.samples.sample import tensors_in

HEADERS = next(Path(sys.prefix, "onnxruntime").rglob("onnxruntime_c_api.h"), None)
needs_header = pytest.mark.skipif(
    not HEADERS, reason="`make test` installs ONNX Runtime's header with micromamba"
)
WITHOUT_TORCH = "import sys; sys.modules.update(dict.fromkeys(['torch', 'tvm', 'tvm_ffi', 'sparta_tune']))\n"


def session(folder, file="tuned.onnx", threads=2, libraries=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # other tests share the cores
    for own in [folder] * (file != "model.onnx") if libraries is None else libraries:
        options.register_custom_ops_library(str(own / "kernels.so"))
    return onnxruntime.InferenceSession(folder / file, options)


def run(opened, inputs):
    return [torch.from_numpy(y) for y in opened.run(None, {name: x.numpy() for name, x in inputs.items()})]


def error(found, expected):
    pairs = zip(found, tensors_in(expected), strict=True)
    return max(float((a - b).norm() / b.norm()) if a.shape == b.shape else torch.inf for a, b in pairs)


def readme_code(folder, language):
    return re.search(rf"```{language}\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]


output_of = functools.partial(subprocess.check_output, text=True, timeout=60)
