"""Every Python block in the manual runs, and every link leads somewhere."""

import doctest
import inspect
import re
import shutil

import pytest
import torch

import fastformer as ff
from fastformer import native
from fastformer.native.extension import ISA_VARIABLE
from tests.harness.processes import ROOT

pytestmark = pytest.mark.unsimulated
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
# The language of a block whose times, sizes or rounding errors differ from machine to machine.
MEASURED = "text measured"
_FIGURE = re.compile(r"(?<![\w.])-?\d[\d,]*(\.\d+)?(e[-+]\d+)?")


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def not_printed(shown, printed):
    lines = [line.split() for line in printed.splitlines()] + [[], ["..."]]
    return [line for line in shown.splitlines() if line.split() not in lines]


@pytest.mark.offline  # which keeps the downloads out of the checks on a GPU
@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.name)
def test_a_page_prints_what_it_shows(page, tmp_path, monkeypatch, capsys):
    if native.load_error() or "avx2" not in native.instruction_sets():
        pytest.skip("the manual shows the native engine at work with AVX2")
    if "espeak-ng" in "".join(blocks(page)) and not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    monkeypatch.setenv(ISA_VARIABLE, "avx2")
    monkeypatch.chdir(tmp_path)
    try:
        exec(compile("\n".join(blocks(page)), page.name, "exec"), {"__name__": "manual"})
    except OSError as error:
        if "huggingface" not in str(error):
            raise
        pytest.skip(f"its model cannot be downloaded: {error}")
    printed, measured = capsys.readouterr().out, "".join(blocks(page, MEASURED))
    assert not not_printed("".join(blocks(page, "text")), printed), printed
    assert not not_printed(_FIGURE.sub("0", measured), _FIGURE.sub("0", printed)), printed


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


PUBLIC = [
    getattr(one, name)
    for one in (ff, ff.families, ff.functional, ff.models)
    for name in one.__all__
]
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
