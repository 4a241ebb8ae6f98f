"""From a chain's steps to the jobs of `program.py`, and to the arrays that their instructions point into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparta_tune.backends.cpu import Cpu
from sparta_tune.families import Config
from sparta_tune.masks import Mask
from sparta_tune.ops.chain import NORMS, Chain, Step, Stored

from ..batched import round_up
from ..product.forms import FORMS
from ..product.int8 import channel_factors, divided, read_channels
from ..product.kinds import KINDS, Kind, Product
from .program import CODES, OF_WEIGHTS, Buffer, Job

_LINE = 64


@dataclass(frozen=True)
class Cut:
    """A value has at least `parts` pieces of at most `piece` channels. Floats have tiles of `depth`."""

    vectors: int
    parts: int
    piece: int
    depth: int
    members: int = 0
    """Weight rows in a register tile, where that is not the kind's usual number."""

    @classmethod
    def of(cls, config: Config) -> "Cut":
        return cls(
            config["vectors"], config["parts"], config["piece"], config["depth"], config.get("members", 0)
        )

    def members_of(self, kind: Kind, device: Cpu) -> int:
        return self.members or kind.members(self.vectors, device)

    def depth_of(self, kind: Kind, width: int) -> int:
        """A rounded piece has one scale, and is small enough to be one tile."""
        return self.size(width) if kind.precision else self.tile(width)

    def tile(self, width: int) -> int:
        return self._sizes(width)[0]

    def size(self, width: int) -> int:
        """Channels in each piece but the last."""
        return self._sizes(width)[1]

    def pieces(self, width: int) -> list[tuple[int, int]]:
        """Each one's first channel, and its count."""
        return [(left, min(self.size(width), width - left)) for left in range(0, width, self.size(width))]

    def _sizes(self, width: int) -> tuple[int, int]:
        pieces = round_up(-(-width // self.piece), self.parts)
        tiles = -(-width // (pieces * self.depth))
        tile = round_up(-(-width // (pieces * tiles)), 16)
        return tile, tile * tiles


def leaders(chain: Chain, masks: dict[int, Mask], kinds: dict[int, Kind]) -> dict[int, int]:
    """For each linear step, the first that reads the same channels in the same form. They round them once."""
    first: dict[Any, int] = {}
    found = {}
    for index, mask in masks.items():
        read = read_channels(mask).tobytes() if kinds[index].precision == "int8" else None
        found[index] = first.setdefault((chain.steps[index].sources, kinds[index].form, read), index)
    return found


def _agreed(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Factors that suit two weights: the smaller, of those that read the channel."""
    return np.where(one * other == 0, one + other, np.minimum(one, other))


class Layout:
    """A chain's products, and where each array lies among the indices or the packed weights."""

    def __init__(
        self, chain: Chain, masks: dict[int, Mask], kinds: dict[int, Kind], cut: Cut, device: Cpu
    ) -> None:
        self.chain, self.cut, self.height = chain, cut, cut.vectors * device.lanes
        self.products: dict[int, Product] = {}
        self.places: list[dict[str, int]] = [{} for _ in chain.steps]
        self.leaders = leaders(chain, masks, kinds)
        self._spans: list[dict[str, slice]] = [{} for _ in chain.steps]
        self._size, indices = 0, bytearray()
        for index, step in enumerate(chain.steps):
            sizes = dict.fromkeys(
                ("scales", "bias") if step.kind in (*NORMS, "affine") else (), 4 * step.width
            )
            if step.kind == "linear":
                kind, ins = kinds[index], masks[index].shape[1]
                bounds = np.append(np.arange(0, step.width, cut.size(step.width)), step.width)
                members, depth = cut.members_of(kind, device), cut.depth_of(kind, ins)
                product = Product.of(kind, members, masks[index], bounds, depth, self.height // 2)
                self.products[index], sizes, sliced = product, product.sizes, product.sliced
                if kind.precision == "int8" and self.leaders[index] == index:
                    sizes["factors"] = 4 * round_up(ins, 4)
                arrays = {"starts": sliced.starts, "targets": product.targets, "dead": product.dead}
                for name, array in (arrays | {"offsets": sliced.offsets}).items():
                    self.places[index][name] = len(indices)
                    indices += array.astype(np.uint16 if name == "offsets" else np.int32).tobytes()
                    indices += bytes(-len(indices) % _LINE)
            for name, size in sizes.items():
                self._spans[index][name] = slice(self._size, self._size + size)
                self.places[index][name], self._size = self._size, self._size + round_up(size, _LINE)
        self.indices = np.frombuffer(indices, np.uint8)

    def is_only_rounded(self, value: int) -> bool:
        readers = [index for index, step in enumerate(self.chain.steps) if value in step.sources]
        return all(i in self.products and self.products[i].kind.precision == "int8" for i in readers)

    def pack(self, stored: Sequence[Stored], smoothing: Mapping[int, Tensor]) -> Tensor:
        packed, factors = torch.zeros(self._size, dtype=torch.uint8, device="cpu"), dict[int, np.ndarray]()
        for index, product in self.products.items():
            if product.kind.precision == "int8" and (weight := stored[index].weight) is not None:
                own = channel_factors(product.mask, weight, smoothing.get(index))
                factors[self.leaders[index]] = _agreed(own, factors.get(self.leaders[index], own))
        for index, (step, (weight, bias)) in enumerate(zip(self.chain.steps, stored, strict=True)):
            arrays = {name: packed[span] for name, span in self._spans[index].items()}
            vectors = {
                "bias": bias,
                "factors": torch.from_numpy(factors[index]) if index in factors else None,
            }
            if index in self.products:
                assert weight is not None
                if (leader := self.leaders[index]) in factors:
                    weight = divided(self.products[index].mask, weight, factors[leader])
                self.products[index].pack(weight, arrays)
            elif arrays:
                scales = packed.new_ones(step.width) if weight is None else weight
                vectors["scales"] = scales.float() * (step.number if step.kind == "affine" else 1)
            for name, vector in vectors.items():
                if vector is not None:
                    arrays[name].view(torch.float32)[: len(vector)] = vector
        return packed


class Lowering:
    """With `piecewise`, a layer that narrows its input takes each piece of that in a job of its own.

    `added` is the number of a tensor that is added to the outputs: a lone layer's bias, which is not packed.
    """

    def __init__(self, layout: Layout, piecewise: bool, added: int) -> None:
        self.jobs: list[Job] = []
        self._layout, self._piecewise, self._row = layout, piecewise, 4 * layout.height
        self._buffers: dict[tuple[int, str], list[Buffer]] = {}
        chain, cut = layout.chain, layout.cut
        tensors = [*chain.indices("input"), *chain.outputs]
        self._loads: dict[int, list[dict[str, Any]]] = {}
        """Those of the inputs that are read only in int8, and so never held as floats."""
        for index, step in enumerate(chain.steps):
            # A piece has a spare channel, for padding members to write.
            own = [Buffer((cut.size(step.width) + 1) * self._row) for _ in cut.pieces(step.width)]
            self._buffers[index, "floats"] = own
            if step.kind == "linear":
                self._linear(index, step)
            elif step.kind in NORMS:
                self._norm(index, step)
            elif step.kind == "rotary":
                self._rotary(index, step)
            elif step.kind != "input":
                self._pointwise(index, step)
            for (left, count), piece in (
                zip(cut.pieces(step.width), own, strict=True) if index in tensors else ()
            ):
                move = {"count": count, "first": left, "width": step.width, "number": tensors.index(index)}
                if step.kind == "input" and layout.is_only_rounded(index):
                    self._loads.setdefault(index, []).append(move)
                elif step.kind == "input":
                    self.jobs.append(Job([move | {"code": "load", "target": piece}], [], piece, -1 - index))
                else:
                    store = move | {"code": "store", "source": piece, "bias": added}
                    self.jobs.append(Job([store], [piece], None, len(chain.steps)))

    def _pieces(self, index: int) -> list[tuple[int, int, Buffer]]:
        pieces = self._layout.cut.pieces(self._layout.chain.steps[index].width)
        return [
            (*piece, buffer) for piece, buffer in zip(pieces, self._buffers[index, "floats"], strict=True)
        ]

    def _vectors(self, index: int, left: int) -> dict[str, int]:
        """Where a step's bias and scales for the channels from `left` are."""
        places = self._layout.places[index]
        return {name: places[name] + 4 * left for name in ("bias", "scales") if name in places}

    def _pointwise(self, index: int, step: Step) -> None:
        for number, (left, count, target) in enumerate(self._pieces(index)):
            reads = [self._buffers[source, "floats"][number] for source in step.sources]
            fields = {
                "code": step.kind,
                "target": target,
                "source": reads[0],
                "other": reads[-1],
                "count": count,
            }
            self.jobs.append(
                Job([fields | self._vectors(index, left)], reads, target, index, overwrites=True)
            )

    def _rotary(self, index: int, step: Step) -> None:
        """An instruction for each run of channels whose operands each lie in one piece."""
        x, cos, sin = step.sources
        cut, steps = self._layout.cut, self._layout.chain.steps
        dim, half = steps[cos].width, steps[cos].width // 2
        for left, count, target in self._pieces(index):
            instructions, reads, at = [], list[Buffer](), left
            while at < left + count:
                within, fields = at % dim, dict[str, Any]()
                run = min(left + count - at, half - within % half)
                partner = at + half if within < half else at - half
                for name, value, channel in [
                    ("source", x, at),
                    ("other", x, partner),
                    ("first", cos, within),
                    ("end", sin, within),
                ]:
                    size = cut.size(steps[value].width)
                    reads.append(self._buffers[value, "floats"][channel // size])
                    fields[name], run = (
                        reads[-1].at(channel % size * self._row),
                        min(run, size - channel % size),
                    )
                fields |= {"target": target.at((at - left) * self._row), "number": -1 if within < half else 1}
                instructions.append(fields | {"code": "rotate", "count": run})
                at += run
            self.jobs.append(Job(instructions, list(dict.fromkeys(reads)), target, index))

    def _norm(self, index: int, step: Step) -> None:
        sources = self._pieces(step.sources[0])
        moments = Buffer(2 * self._row * len(sources))
        for number, (_, count, source) in enumerate(sources):
            fields = {"code": "moments", "target": moments.at(2 * self._row * number), "source": source}
            fields |= {"count": count, "number": step.kind == "layer_norm"}
            self.jobs.append(Job([fields], [source], moments, index))
        whole = {
            "width": step.width,
            "piece": sources[0][1],
            "number": np.float32(step.number).view(np.int32),
        }
        for (left, count, target), (_, _, source) in zip(self._pieces(index), sources, strict=True):
            fields = {
                "code": "normalise",
                "target": target,
                "source": source,
                "other": moments,
                "count": count,
            }
            self.jobs.append(
                Job([fields | whole | self._vectors(index, left)], [source, moments], target, index)
            )

    def _in_form(self, index: int, form: str) -> list[Buffer]:
        """A step's input. A rounded piece starts with two channels' room, for scales and zero points."""
        layout, leader = self._layout, self._layout.leaders[index]
        (value,) = layout.chain.steps[index].sources
        if form == "floats":
            return self._buffers[value, form]
        if (leader, form) not in self._buffers:
            self._buffers[leader, form] = []
            size = layout.cut.size(layout.chain.steps[value].width)
            channels = round_up(size // FORMS[form].run // FORMS[form].joins, 16)
            for number, (left, count, source) in enumerate(self._pieces(value)):
                # Rows that are rounded as they are loaded wait at the end.
                end = (2 + channels) * self._row
                target = Buffer(end + 16 * (size + 2 * _LINE) * (value in self._loads))
                fields = {"code": form, "target": target.at(2 * self._row), "other": target, "source": source}
                fields |= {"count": count, "scales": layout.places[leader].get("factors", 0) + 4 * left}
                if value in self._loads:
                    fields |= self._loads[value][number] | {"code": f"load_{form}", "source": target.at(end)}
                    self.jobs.append(Job([fields], [], target, -1 - value))
                else:
                    self.jobs.append(Job([fields], [source], target, len(layout.chain.steps)))
                self._buffers[leader, form].append(target)
        return self._buffers[leader, form]

    def _linear(self, index: int, step: Step) -> None:
        product, places, cut = self._layout.products[index], self._layout.places[index], self._layout.cut
        form, ins = product.kind.form.name, product.mask.shape[1]
        sources = self._in_form(index, form)
        tiles = cut.size(ins) // cut.depth_of(product.kind, ins)
        common = {name: places[name] for name in OF_WEIGHTS}
        common["code"] = CODES.index("multiply") + KINDS.index(product.kind)
        for number, (left, _, target) in enumerate(self._pieces(index)):
            own: dict[str, Any] = common | self._vectors(index, left) | {"target": target}
            first, end = product.dead_lists[number : number + 2]
            fill = own | {"code": "fill", "targets": places["dead"], "first": first, "end": end}
            parts: list[list[dict[str, Any]]] = [[fill], *([] for _ in sources[1:])]
            for tile in range(product.tiles):
                source, (first, end) = (
                    sources[tile // tiles],
                    product.sliced.lists[number * product.tiles + tile :][:2],
                )
                start = self._row * (tile % tiles * cut.tile(ins) if form == "floats" else 2)
                parts[tile // tiles].append(
                    own | {"source": source.at(start), "other": source, "first": first, "end": end}
                )
            if self._piecewise and ins > step.width:
                for position, (part, source) in enumerate(zip(parts, sources, strict=True)):
                    self.jobs.append(
                        Job(part, [source, target][: 1 + bool(position)], target, index, is_heavy=True)
                    )
            else:
                self.jobs.append(
                    Job([one for part in parts for one in part], sources, target, index, is_heavy=True)
                )
