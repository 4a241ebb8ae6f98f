"""A tuned model as ONNX files and a library of its kernels.

`interface.py` names the inputs and outputs. `outline.py` has torch export all but the towers and the regions,
which stay as gaps. `files.py` fills those from `standard.py` or from `custom.py`, with the winners that
`choices.py` finds. `library.py` builds the kernels into a library, and `checking.py` runs it all.
"""

from sparta_tune.exporting.api import export
from sparta_tune.exporting.report import ExportReport

__all__ = ["ExportReport", "export"]
