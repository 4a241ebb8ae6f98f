"""Activations on whole vectors, by their names in `ops/chain.py`."""

import math
from collections.abc import Callable

from .builder import Expr, T, broadcast, lanes_of
from .simd import LOG2_E, exp2, hold, larger

_TAIL = (
    -0.999999355,
    -1.15113666,
    -0.458969945,
    -0.0531509636,
    0.00791625746,
    -0.00072047276,
    2.76617614e-05,
)
"""`log2(Phi(-a))` from 0 to `_FAR`, in rising powers of `a`. It keeps GELU within 1e-7."""
_FAR = 6.0


def _relu(x: Expr) -> Expr:
    return larger(broadcast(0.0, lanes_of(x)), x)


def _gelu(x: Expr) -> Expr:
    """`relu(x) - |x| * Phi(-|x|)`."""
    lanes = lanes_of(x)
    far, size = broadcast(_FAR, lanes), hold(T.abs(x))
    size = hold(T.Select(size < far, size, far))
    series = broadcast(_TAIL[-1], lanes)
    for coefficient in reversed(_TAIL[:-1]):
        series = hold(series * size + broadcast(coefficient, lanes))
    return _relu(x) - size * exp2(series)


def _gated(x: Expr, linear: float, cubic: float = 0.0) -> Expr:
    """`x * sigmoid(linear * x + cubic * x ** 3)`."""
    lanes = lanes_of(x)
    slope = broadcast(-LOG2_E * linear, lanes)
    power = hold(x * (x * x * broadcast(-LOG2_E * cubic, lanes) + slope if cubic else slope))
    most = broadcast(127.0, lanes)
    return x / (broadcast(1.0, lanes) + exp2(hold(T.Select(power < most, power, most))))


_TANH = 2 * math.sqrt(2 / math.pi)
ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": _relu,
    "gelu": _gelu,
    "gelu_tanh": lambda x: _gated(x, _TANH, _TANH * 0.044715),
    "silu": lambda x: _gated(x, 1.0),
    "quick_gelu": lambda x: _gated(x, 1.702),
}
