import doctest
import inspect
import re

import pytest

import relay_ops
import takeput
import topi

from .support import reference_page
from .support.processes import ROOT

PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
GROUPING = re.compile(r"(source_|column_)?(order|offsets)")  # on arrays, `Segments` holds these


@pytest.mark.parametrize("name", sorted(name for name, text in PAGES.items() if "```pycon" in text))
def test_examples(name):
    session = "\n".join(re.findall(r"```pycon\n(.*?)```", PAGES[name], re.S))
    result = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(session, {}, name, name, 0)
    )
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize("name", sorted(set(topi.__all__) - {"unravel_index", "position", "group"}))
@pytest.mark.quick
def test_an_operator_has_the_same_arguments_everywhere(name):
    def is_grouping(argument):
        return name != "embedding_bag" and GROUPING.fullmatch(argument)

    def arguments(package):
        parameters = inspect.signature(getattr(package, name)).parameters.values()
        return [
            (x.name, x.kind, x.default)
            for x in parameters
            if x.name not in ("out", "deterministic", "sparse") and not is_grouping(x.name)
        ]

    assert arguments(relay_ops) == arguments(topi)
    checked = [
        (x, kind, None if x == "num_segments" else "raise" if default == "clip" else default)
        for x, kind, default in arguments(topi)
    ]
    assert arguments(takeput) == checked
    assert f"`{name}(" in PAGES["operators.md"] + PAGES["segments.md"] + PAGES["expressions.md"]


@pytest.mark.quick
def test_the_reference_is_that_of_the_code():
    assert PAGES["reference.md"] == reference_page.text()


@pytest.mark.quick
def test_links_lead_somewhere():
    def anchors(text):
        titles = re.findall(r"^#+ (.*)", text, re.M)
        return {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles}

    for name, text in PAGES.items():
        folder = ROOT if name == "README.md" else ROOT / "docs"
        for path, anchor in re.findall(
            r"\]\(([\w./-]*)(?:#([\w-]+))?\)", re.sub(r"`[^`\n]*`", "", text)
        ):
            assert (folder / path).exists(), (name, path)
            assert not anchor or anchor in anchors((folder / (path or name)).read_text()), (
                name,
                anchor,
            )
        for path in re.findall(r"`((?:tests|benchmarks|examples)/[\w/.]+)`", text):
            assert (ROOT / path).exists(), (name, path)
