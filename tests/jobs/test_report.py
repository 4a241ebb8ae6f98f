"""`sparta-tune report`."""

import base64
import gzip
import io
import itertools
import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.image import imread

import sparta_tune
from sparta_tune.jobs.logged import _RUNNER_UP
from sparta_tune.tuning.playoff import Look, why_dense
from tests.cli.helpers import mask_file
from tests.tuning.helpers import inputs, stack

NAME = '"><script>alert(1)</script><img src=x> {{ 7 * 7 }} &amp; größe'
MASK = torch.ones(24, 17).tril() * (torch.arange(24) % 2)[:, None]


class Page(HTMLParser):
    def __init__(self, path="report.html"):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def all(self, wanted):
        return [attributes for tag, attributes in self.elements if tag == wanted]


@pytest.fixture
def log(cli, offer):
    """One search of 37 trials, the first of them wrong."""
    offer("tiled", "wrong")
    torch.save({NAME: MASK}, "model.pt")
    cli("tune", "model.pt", "--rows", 8, "--algo", "grid")
    return next(Path("tuning_logs").iterdir())


def test_the_page_has_the_mask_the_winner_the_block_sizes_and_the_progress(cli, log):
    cli("report", log, "-o", "page.html")
    page = Page("page.html")
    (image,) = page.all("img")
    pixels = imread(io.BytesIO(base64.b64decode(image["src"].removeprefix("data:image/png;base64,"))))
    assert np.array_equal(pixels[..., 0] < 0.5, MASK.bool())
    assert "Winner against dense: 10.0\N{MULTIPLICATION SIGN}" in page.texts
    by_size = page.texts[page.texts.index("Best trial by block size") :]
    assert list(filter(None, by_size))[1:4] == ["tiled", "height 8, width 4", "2 ms"]
    assert [circle["class"] for circle in page.all("circle")] == ["bad"] + [""] * 36


def test_a_layers_name_stays_text_and_nothing_is_fetched(cli, log):
    cli("report", log)
    page = Page()
    assert page.texts.count(NAME) == 2 and not page.all("script") and not page.all("link")
    addresses = [found[name] for _, found in page.elements for name in ("src", "href") if name in found]
    assert addresses and all(address.startswith(("data:", "#")) for address in addresses)


def test_a_gzipped_log_that_was_cut_shows_its_fastest_trial(cli, log):
    Path("cut.jsonl.gz").write_bytes(gzip.compress(log.read_bytes()[:-20]))
    cli("report", "cut.jsonl.gz")
    page = Page()
    assert any("no playoff" in text for text in page.texts) and "2 ms" in page.texts


@pytest.mark.parametrize("change", [{"mask": [7]}, {"mask": ["xyz"]}, {"tuned_ms": 0.0}, {"config": None}])
def test_a_damaged_winner_line_costs_only_the_picture(cli, log, change):
    *trials, winner = log.read_text().splitlines()
    log.write_text("\n".join([*trials, json.dumps(json.loads(winner) | change)]))
    cli("report", log)
    assert len(Page().all("section")) == 1 and not Page().all("img")


@pytest.mark.parametrize(
    "change",
    [
        {"tuned_ms": 2.71},
        {"family": "dense", "tuned_ms": 20.0, "reason": "the best sparse kernel (tiled, 2.71 ms) is slower"},
    ],
)
def test_a_kernel_has_one_time_though_its_playoff_differed_from_its_trial(cli, log, change):
    *trials, winner = log.read_text().splitlines()
    log.write_text("\n".join([*trials, json.dumps(json.loads(winner) | change)]))
    cli("report", log)
    texts = list(filter(None, Page().texts))
    assert {after for text, after in itertools.pairwise(texts) if text == "height 8, width 4"} == {"2.71 ms"}
    assert "tiled height 8, width 4: 2.71 ms" in texts and "2 ms" not in texts


def test_the_reason_for_dense_is_read_as_the_playoff_writes_it():
    assert _RUNNER_UP.search(why_dense("few_rows", Look(1.234e-5, 1e-6))).groups() == ("few_rows", "1.23e-05")


def test_the_whole_model_comes_first_and_like_layers_share_a_section(cli):
    report = sparta_tune.tune(stack(4), inputs())
    with open(report.log, "a") as log:
        log.write('{"format": 1, "kind": "model", "name": "damaged", "dense_ms": 1.0, "tuned_ms": 0.0}\n')
    cli("report", report.log)
    page = Page()
    headings = [text for text in page.texts if text.startswith("The whole")]
    assert headings == [f"The whole Sequential runs {report.speedup:.2f}\N{MULTIPLICATION SIGN} as fast"]
    assert set(report.time_split) <= set(page.texts)
    assert len(page.all("section")) == len(page.all("svg")) == 1
    assert page.texts.count("estimated from a like mask's") == 3 and "trials, in 1 search" in page.texts


def test_repeated_layers_that_were_each_searched_keep_their_figures_in_one_section(cli):
    cli(
        "tune", *map(mask_file, range(3)), mask_file(name="other.npz", outs=17), "--rows", 8, "--algo", "grid"
    )
    cli("report", "tuning_logs")
    assert (len(Page().all("section")), len(Page().all("svg"))) == (2, 4)


def test_bad_arguments_get_one_line_and_replace_nothing(cli, log):
    Path("report.html").write_text("the old page")
    assert "absent.jsonl: No such file" in cli.refuses("report", log, "absent.jsonl")
    assert "model.pt holds no trial" in cli.refuses("report", "model.pt")
    assert "named like a log" in cli.refuses("report", log, "-o", log)
    assert "tuning_logs: Is a directory" in cli.refuses("report", log, "-o", "tuning_logs")
    assert Path("report.html").read_text() == "the old page"
