"""Opening pickles of formats 1 and 2. Each class here turns into today's as it is read."""

from typing import Any

from sparta_tune.ops.conv import Axis, Window
from sparta_tune.runtime.conv import Conv2d
from sparta_tune.runtime.linear import Linear
from sparta_tune.runtime.weights import BitmapWeight, CsrWeight, DenseWeight


def _become(old: Any, kind: type, *arguments: Any, **options: Any) -> None:
    old.__class__ = kind
    old.__init__(*arguments, **options)


def _take_slots(layer: Any, slots: dict[str, Any]) -> None:
    vars(layer).update({"slot" if name in ("spmm", "conv2d") else name: slot for name, slot in slots.items()})


class MaskedLinear(Linear):
    def __setstate__(self, state: dict[str, Any]) -> None:
        options, mask = state["options"], state["slots"]["spmm"].mask
        stored = mask.T if options["transposed"] else mask
        weight = Linear.on_dense(stored, imposed=options.pop("given"), **options).weight
        weight.dense_grad = state["dense_grad"]
        _become(self, Linear, weight)
        _take_slots(self, state["slots"])


class CsrOperator(Linear):
    def __setstate__(self, state: dict[str, Any]) -> None:
        mask = state["slots"]["spmm"].mask
        _become(self, Linear, CsrWeight(mask))
        _take_slots(self, state["slots"])


class MaskedConv2d(Conv2d):
    def __setstate__(self, state: dict[str, Any]) -> None:
        options, window, own = state["options"], state["window"], state["own"]
        window = Window(Axis(**window["down"]), Axis(**window["across"]), window["groups"])
        mask = own["conv2d"].mask.reshape(own["stored_shape"])
        _become(self, Conv2d, mask, window, imposed=options["given"], name=options["name"])
        self.weight.dense_grad = own["dense_grad"]
        _take_slots(self, {"conv2d": own["conv2d"]})


class Storage:
    """Format 2 held how a weight was stored in an object of its own. Its attributes tell which kind."""


class SparseWeight(DenseWeight):
    def __setstate__(self, state: dict[str, Any]) -> None:
        options = state["options"]
        storage = vars(options.pop("storage"))
        if "dtype" in storage:
            _become(self, BitmapWeight, options["mask"], storage["dtype"], None)
        elif "part" in storage:
            _become(self, DenseWeight, **options, **storage)
            self.dense_grad, self._should_warn = state["dense_grad"], state["should_warn"]
        else:
            _become(self, CsrWeight, options["mask"])


def after_load(module: Any, incompatible: Any) -> None:
    """A hook that each tuned layer held. There is nothing left for it to do."""
