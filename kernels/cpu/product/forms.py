"""What a lane of activations holds. Whatever the form, a weight's share of a step is one 32-bit word."""

from typing import NamedTuple


class Form(NamedTuple):
    name: str
    precision: str | None
    run: int
    """Consecutive channels in a lane."""
    dtype: str
    """Of its words, as `sums` is of what they add up to."""
    sums: str
    instructions: tuple[str, ...] = ()
    """Those that it needs. The first multiplies, and without one that is a multiply-add of floats."""
    joins: int = 1
    """The columns, from anywhere, that a step loads and interleaves."""


FLOATS = Form("floats", None, 1, "float32", "float32")
PAIRS = Form("pairs", "bfloat16", 2, "uint32", "float32", ("dot_pairs", "narrow"))
QUADS = Form("quads", "int8", 4, "int32", "int32", ("dot_bytes",))
BYTES = Form("bytes", "int8", 1, "int32", "int32", ("dot_bytes",), joins=4)
"""A vector is one channel, for four vectors of rows."""
MILD = QUADS._replace(name="mild", instructions=("dot_mild_bytes", "dot_wild_bytes"))
"""For processors whose fastest product is exact only for most weights: see `mild.py`."""
FORMS = {form.name: form for form in (FLOATS, PAIRS, QUADS, BYTES, MILD)}
