"""The user's data, in a part to learn from and a part that only judges."""

import contextlib
import itertools
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch import Tensor

from sparta_tune.model.fusion.preparing import batch_sizes
from sparta_tune.model.samples.calls import Call, plain
from sparta_tune.model.samples.sample import Sample, floating, tensors_in
from sparta_tune.optimizing import tokens
from sparta_tune.optimizing.subject import Subject, Text
from sparta_tune.optimizing.tokens import Layout
from sparta_tune.pruning.batches import require_batches, run
from sparta_tune.pruning.structure.answers import Batch
from sparta_tune.pruning.structure.sublayers import linear_layers, matrix
from sparta_tune.torch_internals import map_tensors

MOST_TOKENS, MOST_ROWS, MOST_BYTES = 2_000_000, 100_000, 512 << 20
"""No more is read: of tokens and their rows, or of any other tensors."""
_HELD_OUT, _EXAMPLE_TOKENS = 5, 16
_USUAL_TEXTS, _USUAL_TOKENS = 32, 2048
_USUAL_WORK = 1 << 36
"""Multiply-adds. Tuning runs the sample dozens of times, so a large model gets a smaller one."""
_PART = 512
"""Rows are held out in parts of this many, each a fair sample of their lengths."""

Run = Callable[[Any], Any]


@dataclass
class Corpus:
    held_out: list[list[Batch]]
    """In parts, of which judging takes as many as it has time for."""
    calibration: Callable[[], Iterable[Batch]]
    """The rest once, in a new order each time."""
    training: Iterator[Batch]
    """The rest without end."""
    example: Batch
    """A small one, to find the model's sublayers with."""
    sample: Any
    """A usual batch and one row of it, as `tune` takes them."""
    notes: list[str]


def read(subject: Subject, batches: Any, least: int, seconds: float) -> Corpus:
    """A fifth is held out, or up to half if that has fewer than `least` rows. Reading may take `seconds`."""
    require_batches(batches, "batches")
    chance, texts = random.Random(0), list[Text]()
    items = _shuffled(batches, chance) if isinstance(batches, Sequence) else batches
    layout, rows, others, seen = None, list[Tensor](), list[Batch](), set[int]()
    usual: list[Run] = []
    count, size, notes, deadline = 0, 0, [], time.monotonic() + seconds
    for number, (call, name) in enumerate(_calls(subject, items, texts)):
        found = Layout.of(subject.model, call) if isinstance(call, Call) and not others else None
        if found and (layout is None or found[0] == layout):
            layout, new = found[0], [row for row in found[1] if _is_new(row, seen)]
            rows += new
            count += sum(row.shape[1] for row in new)
        elif layout:
            raise ValueError(f"{name} has other arguments than the batches before it")
        elif not isinstance(call, Call) or _is_new(call, seen):
            others.append(Batch(call, name))
            size += sum(tensor.nbytes for tensor in tensors_in(call))
        usual += [call] * (len(usual) < 9)
        is_late = time.monotonic() > deadline and (len(rows) > 5 * max(least, 100) or len(others) > 20)
        if is_late or count > MOST_TOKENS or max(len(rows), number) > MOST_ROWS or size > MOST_BYTES:
            if not isinstance(batches, Sequence):
                notes.append(
                    f"Only the first {len(rows or others):,} {'rows' if layout else 'batches'} were read, so "
                    "the quality holds for data like those. Shuffle the data if it is in any order."
                )
            break
    if len(rows or others) < 2:
        what = "rows" if layout else "batches"
        raise ValueError(
            f"too little data: batches has {len(rows or others)} different {what}, and some must be held out "
            "to judge the others' result" + "; an iterator gives its own only once" * (not usual)
        )
    sample = _sample(subject, usual, texts, layout)
    if layout is None:
        wanted = -(-least * len(others) // max(1, sum(map(_rows_in, others))))
        held, rest = _split(others, wanted, chance)
        again = itertools.chain.from_iterable(chance.sample(rest, len(rest)) for _ in itertools.count())
        parts, example = [[batch] for batch in held], _two_rows(subject, rest[0])
        return Corpus(parts, lambda: chance.sample(rest, len(rest)), again, example, sample, notes)
    held_rows, own = _split(rows, least, chance)
    parts = [
        tokens.whole_batches(layout, held_rows[at : at + _PART]) for at in range(0, len(held_rows), _PART)
    ]
    longest = max(own[:32], key=lambda row: row.shape[1])
    short = torch.cat([longest[:, :-1][:, :_EXAMPLE_TOKENS], longest[:, -1:]], 1)
    example = layout.batch(torch.stack([short, short]))
    endless = tokens.endless(layout, own)
    return Corpus(
        parts, lambda: map(layout.batch, tokens.epoch(layout, own, chance)), endless, example, sample, notes
    )


def _two_rows(subject: Subject, batch: Batch) -> Batch:
    """The whole batch, where the model does not take that."""
    with contextlib.suppress(Exception):
        assert isinstance(batch.run, Call)
        call = Call(batch.run.module, *list(batch_sizes(subject.model, batch.run.arguments, 2))[-1])
        run(Sample(subject.model, call))
        return Batch(call, batch.name)
    return batch


def _shuffled(items: Sequence[Any], chance: random.Random) -> Iterator[Any]:
    """So that what is read of a long one is a fair sample."""
    return (items[at] for at in chance.sample(range(len(items)), min(len(items), 2 * MOST_ROWS)))


def _split(items: list[Any], least: int, chance: random.Random) -> tuple[list[Any], list[Any]]:
    count = min(max(1, len(items) // _HELD_OUT, least), len(items) // 2, max(least, 8 * _PART))
    items = chance.sample(items, len(items))
    return items[:count], items[count:]


def _is_new(thing: Any, seen: set[int]) -> bool:
    """A repeat on both sides of the split would be judged on what was learnt."""
    digest = xxhash.xxh3_64()
    for tensor in tensors_in(thing):
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    before = len(seen)
    seen.add(digest.intdigest())
    return len(seen) > before or not any(True for _ in tensors_in(thing))


def _rows_in(batch: Batch) -> int:
    return next((len(tensor) for tensor in tensors_in(batch.run) if tensor.ndim), 1)


def _is_pair(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(part, str) for part in item)


def _texts_in(item: Any, has_pairs: bool) -> list[Text] | None:
    if isinstance(item, str) or (has_pairs and _is_pair(item)):
        return [item if isinstance(item, str) else tuple(item)]
    parts = (
        [_texts_in(part, has_pairs) for part in item] if isinstance(item, list | tuple) and item else [None]
    )
    return None if None in parts else [text for part in parts for text in part or ()]


def _calls(subject: Subject, items: Iterable[Any], first_texts: list[Text]) -> Iterator[tuple[Run, str]]:
    """Two texts together are a pair, if the first item is such a pair or a list of them."""
    waiting: list[Text] = []
    has_pairs = None
    for item in itertools.chain(items, [end := object()]):
        if has_pairs is None:
            starts = [item, *item[:1]] if isinstance(item, list | tuple) else []
            has_pairs = not subject.splits_pairs and any(map(_is_pair, starts))
        if item is not end and (texts := _texts_in(item, has_pairs)) is None:
            yield from ((call, "a batch") for call in _as_calls(subject, item))
            continue
        waiting += [] if item is end else [text for text in texts or () if "".join(text).strip()]
        while len(waiting) >= _USUAL_TEXTS or (waiting and item is end):
            some, waiting = waiting[:_USUAL_TEXTS], waiting[_USUAL_TEXTS:]
            first_texts += [] if first_texts else some
            yield from ((call, "a batch of texts") for call in subject.tokenised(some))


def _as_calls(subject: Subject, item: Any) -> list[Run]:
    """A function stays one if gradients pass through it. Else its calls of the model stand for it."""
    sample = Sample(subject.model, item, "a batch")
    if not sample.is_function:
        return [Call("", *plain(sample.calls[0].arguments))]
    try:
        output = run(sample, gradients=True)
    except Exception as error:
        raise sample.rejection(error) from error
    if any(tensor.requires_grad for tensor in floating(tensors_in(output))) or not sample.calls:
        return [item]
    return list(sample.calls)


def _sample(subject: Subject, usual: list[Run], texts: list[Text], layout: Layout | None) -> Any:
    calls = sorted(
        (c for c in usual if isinstance(c, Call)), key=lambda c: sum(map(Tensor.numel, tensors_in(c)))
    )
    if not calls:
        return subject.given_sample(usual[0])
    call = calls[len(calls) // 2]
    if layout is None:
        sizes = batch_sizes(subject.model, call.arguments)
        return subject.sample([Call(call.module, *own) for own in sizes], ())
    call = tokens.without_labels(call)
    weights = sum(matrix(layer).numel() for layer in linear_layers(subject.model))
    most = min(_USUAL_TOKENS, max(_USUAL_TOKENS // 4, _USUAL_WORK // max(1, weights)))
    count = max(2, most // next(tensors_in(call)).shape[-1])
    first = Call("", *map_tensors(lambda tensor: tensor[:count], call.arguments))
    return subject.sample([first, tokens.middling_row(subject.model, call)], texts[:count])
