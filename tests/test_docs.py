"""Every Python block in the manual runs, and every link leads somewhere."""

import re

import pytest

from tests.harness.processes import ROOT

pytestmark = pytest.mark.unsimulated
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.name)
def test_the_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(compile("\n".join(blocks(page)), page.name, "exec"), names)
    assert "ff" in names or "fastformer" in names


def test_the_links_resolve():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    ]
    assert links and not [link for link in links if not link.exists()]
