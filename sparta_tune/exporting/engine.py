"""Runs an exported file as a server would, with no torch: `python engine.py MODEL LIBRARY CALLS RESULTS`.

It has a process of its own, which a faulty library cannot take the exporting one down with.
"""

import sys

import numpy as np


def main(model: str, library: str, calls: str, results: str) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    if library:
        options.register_custom_ops_library(library)
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names, arrays = [one.name for one in session.get_inputs()], list(np.load(calls).values())
    feeds = [dict(zip(names, arrays[at:], strict=False)) for at in range(0, len(arrays), len(names))]
    np.savez(results, *(output for feed in feeds for output in session.run(None, feed)))


if __name__ == "__main__":
    main(*sys.argv[1:])
