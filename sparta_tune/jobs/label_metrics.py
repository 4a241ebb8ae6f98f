"""A metric from labelled texts: a classifier's accuracy, or the rank correlation of scores or of cosines."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import scipy.stats
import torch

from sparta_tune.jobs.examples import Example, number_in
from sparta_tune.optimizing.subject import Subject, Text
from sparta_tune.pruning.structure.answers import EMBEDDINGS, LABELS, Answers, Batch

_BATCH = 32


def texts_of(examples: Sequence[Example], takes_pairs: bool) -> list[Text]:
    if not takes_pairs:
        return [text for example in examples for text in example.texts]
    return [own[0] if len(own := example.texts) == 1 else (own[0], own[1]) for example in examples]


def metric_of(subject: Subject, examples: Sequence[Example], takes_pairs: bool) -> Callable[[Any], float]:
    texts = texts_of(examples, takes_pairs)
    order = sorted(range(len(texts)), key=lambda at: len("".join(texts[at])))
    parts = ([texts[at] for at in order[start : start + _BATCH]] for start in range(0, len(order), _BATCH))
    batches = [Batch(call, "the labelled texts") for part in parts for call in subject.tokenised(part)]
    answers = Answers(subject.model, batches[0], subject.pooling)
    if answers.kinds[0] == EMBEDDINGS and len(texts) != 2 * len(examples):
        raise ValueError(
            "labels judge an embedding model only as the similarities of pairs, in two columns of texts: "
            "give those, or --label none"
        )
    with torch.no_grad():
        if len(answers.of(batches[0])[0]) > _BATCH or len(answers.of(batches[0])) > 1:
            raise ValueError(
                "this model answers for each token, and a label is for a whole text: give --label none"
            )
    config = subject.model.config if answers.kinds[0] == LABELS else None
    labels = torch.tensor([_class(one, config) if config else _score(one) for one in examples])
    if len(labels.unique()) < 2:
        raise ValueError(
            f"every label is {examples[0].label!r}, which cannot tell a good model from a bad one"
        )

    def metric(_: Any) -> float:
        rows = torch.cat([answers.of(batch)[0] for batch in batches]).cpu()[torch.tensor(order).argsort()]
        if answers.kinds[0] == LABELS:
            return float((rows.argmax(1) == labels).float().mean())
        scores = (
            torch.cosine_similarity(rows[::2], rows[1::2]) if answers.kinds[0] == EMBEDDINGS else rows[:, 0]
        )
        return float(scipy.stats.spearmanr(scores, labels).statistic)

    with torch.no_grad():
        score, count = metric(subject.model), len(labels)
    chance = float(labels.bincount().max()) / count if answers.kinds[0] == LABELS else 0.0
    spread = math.sqrt((chance * (1 - chance) or 1) / count)
    if not score > chance + spread:
        raise ValueError(
            f"the dense model scores {score:.3f} on these labels, and guessing would score {chance:.3f}, so "
            "they cannot judge it. Check that they are in its own terms, or give --label none"
        )
    return metric


def _class(example: Example, config: Any) -> int:
    """By its name in the model's config, or by its number."""
    names = {str(name).lower(): int(number) for number, name in config.id2label.items()}
    known = {form: number for number in names.values() for form in (str(number), f"{number}.0")} | names
    if example.label.lower() not in known:
        classes = ", ".join(f"{number} or {name}" for number, name in config.id2label.items())
        raise ValueError(f"{example.place}: the label is {example.label!r:.60}, expected {classes:.200}")
    return known[example.label.lower()]


def _score(example: Example) -> float:
    try:
        if math.isfinite(score := number_in(example.label)):
            return score
    except ValueError:
        pass
    raise ValueError(f"{example.place}: the label is {example.label!r:.60}, expected a number")
