"""Every Python block in the manual runs, and every link leads somewhere."""

import doctest
import inspect
import re

import pytest
import torch

import fastformer as ff
from fastformer import native
from fastformer.native.extension import ISA_VARIABLE
from tests.harness.processes import ROOT

pytestmark = pytest.mark.unsimulated
README, MANUAL = ROOT / "README.md", sorted(ROOT.glob("docs/*.md"))


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def check_snippets(page, capsys):
    """A block of text shows lines that the page's code prints."""
    names = {}
    exec(compile("\n".join(blocks(page)), page.name, "exec"), names)
    printed = [line.split() for line in capsys.readouterr().out.splitlines()]
    shown = [line.split() for text in blocks(page, "text") for line in text.splitlines()]
    assert "ff" in names and not [line for line in shown if line not in [*printed, ["..."]]]


@pytest.mark.parametrize("page", [*filter(blocks, MANUAL)], ids=lambda page: page.name)
def test_the_snippets_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    check_snippets(page, capsys)


@pytest.mark.offline  # which keeps its download out of the checks on a GPU
def test_the_readmes_example_prints_what_it_shows(capsys, monkeypatch):
    if native.load_error() or "avx2" not in native.instruction_sets():
        pytest.skip("it shows the native engine at work with AVX2")
    monkeypatch.setenv(ISA_VARIABLE, "avx2")
    try:
        check_snippets(README, capsys)
    except OSError as error:
        pytest.skip(f"its model cannot be downloaded: {error}")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *MANUAL], ids=lambda page: page.name)
def test_the_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


PUBLIC = [getattr(one, name) for one in (ff, ff.functional, ff.models) for name in one.__all__]
DOCUMENTED = [*filter(inspect.isfunction, PUBLIC), ff.models.EncoderDecoder.generate]
DOCUMENTED += [ff.models.EncoderDecoder.loss]
DOCUMENTED += [ff.models.EncoderDecoder, ff.models.BertModel, ff.models.BertForPreTraining]


@pytest.mark.parametrize("public", DOCUMENTED, ids=lambda public: public.__name__)
def test_docstrings_have_arguments_and_an_example_that_runs(public):
    assert "Args:" in public.__doc__ and ">>>" in public.__doc__
    if public is not ff.models.from_annotated_transformer:  # it needs the tutorial's model
        names = {"torch": torch, "fastformer": ff} | {one.__name__: one for one in PUBLIC}
        example = doctest.DocTestParser().get_doctest(public.__doc__, names, "example", None, 0)
        assert not doctest.DocTestRunner().run(example).failed
