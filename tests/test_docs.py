"""The manual's links lead somewhere, and its kernel family works as printed."""

import importlib
import re
from pathlib import Path

import pytest
import torch

from sparta_tune.backends import open_device
from sparta_tune.families import families
from tests.conformance.harness import check, problems

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "tuning_logs/README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_example_family_is_found_and_right(tmp_path, monkeypatch):
    pytest.importorskip("tvm")
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/internals.md").read_text(), re.DOTALL)
    (tmp_path / "documented_family.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SPARTA_TUNE_FAMILIES", "documented_family")
    importlib.invalidate_caches()
    family, device = families("spmm", "cpu")["csr"], open_device("cpu")
    for problem in problems("spmm", torch.float32):
        for config in family.configs(problem, device):
            check(family, problem, config, device, rows=(1,))
