"""Users' text stays text, and the answer follows the verdicts."""

import csv
import io
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from lemmalens.core.claims import Claim
from lemmalens.core.errors import LemmaLensError
from lemmalens.reports import latex, markdown
from lemmalens.reports.exhibits import Table
from lemmalens.reports.outline import outline
from lemmalens.reports.page import to_page
from lemmalens.reports.report import Report
from lemmalens.reports.spreadsheets import to_csv
from lemmalens.reports.wording import answer, number, provenance, tally

READER = MarkdownIt().enable(["table", "strikethrough"])


def test_markdown_holds_no_markup_of_the_users(awkward):
    folder, labels = awkward
    blocks = READER.parse((folder / "report.md").read_text())
    spans = [span for block in blocks for span in block.children or ()]
    assert not [token for token in blocks + spans if token.type.startswith("html")]
    assert set(labels) <= {span.content for span in spans if span.type == "text"}


@given(st.text("\\`*_[]()<>|$&~#!-+=.1a; ", min_size=1).filter(str.strip))
@example("---")
@example("1. a")
@example("-1")
def test_escaped_markdown_reads_back_as_it_was(text):
    escaped = markdown.escape(text)
    for source in (escaped, markdown.table([escaped], [])):
        [inline] = [block for block in READER.parse(source) if block.type == "inline"]
        assert [(span.type, span.content) for span in inline.children] == [("text", " ".join(text.split()))]


def test_figures_hold_labels_as_text(awkward):
    folder, labels = awkward
    for path in folder.glob("figures/*.svg"):
        texts = {node.text for node in ElementTree.parse(path).findall(".//{*}text")}
        assert {"</script>", "$x_1$", "=SUM(A1)", "中文"} <= texts & set(labels), path.name


def test_no_csv_cell_is_a_formula(awkward):
    cells = [cell for path in awkward[0].glob("figures/*.csv") for row in csv.reader(path.open()) for cell in row]
    assert "'=SUM(A1)" in cells
    assert not [cell for cell in cells if cell.startswith(("=", "@", "+"))]


def test_csv_keeps_numbers_as_numbers():
    text = to_csv(["@a"], [[-1.5e-7], ["-3"], ["-1+2"], [" =1"], [float("-inf")], [0.1 + 0.2], ['a,"b"\n']])
    expected = ["'@a", "-1.5e-07", "-3", "'-1+2", "' =1", "-Infinity", "0.30000000000000004", 'a,"b"\n']
    assert [cell for [cell] in csv.reader(io.StringIO(text))] == expected


def test_latex_holds_no_command_of_the_users(awkward):
    table = (awkward[0] / "claims.tex").read_text()
    assert table.isascii() and r"\input" not in table and r"\$x\_1\$" in table
    [row] = [line for line in table.splitlines() if line.startswith("1 &")]
    assert len(re.findall(r"(?<!\\)&", row)) == 3
    assert latex.escape("α ≤ 5% --out é") == r"\ensuremath{\alpha} \ensuremath{\leq} 5\% -{}-out \'{e}"


def checked(id, statement, counterexample=None):
    return Claim.from_check(id, statement, counterexample=counterexample, domain="all", size=3, finding="")


def answer_in_both_forms(report):
    parts = [[] for _ in report.sections]
    box = to_page(report, parts, in_folder=False).split('<section class="answer"')[1].split("</section>")[0]
    return " ".join(re.sub("<[^>]*>", " ", box).split()), markdown.to_markdown(report, parts).split("## Claims")[0]


def test_the_answer_flips_with_the_verdict():
    for counterexample, verdict in ((None, "verified"), (0, "refuted")):
        claim = replace(checked("a", "The decoder sorts.", counterexample), finding="It was run.")
        page, text = answer_in_both_forms(Report("T", "?").add("S", claim))
        assert f"{verdict} The decoder sorts." in page
        assert f"\n- **{verdict.title()}:** The decoder sorts.\n" in text
        assert ("It was run." in page) == ("It was run." in text) == (verdict == "refuted")


def test_the_answer_never_hides_a_refuted_claim():
    report = Report("T", "?").add("S", checked("a", "LSA fits."), checked("b", "It sorts. It is fast.", 1))
    assert [claim.id for claim in answer(replace(report, headline=["a"]))] == ["a", "b"]
    assert tally(report.claims) == "Of 2 claims, 1 is verified and 1 is refuted."


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.99996, "0.99996"), (1.0, "1"), (0.8125, "0.8125"), (1.23456e-7, "1.235e-7"), (123456.7, "123457"), (-0.0, "0")],
)
def test_numbers_are_short_but_never_rounded_up_to_perfect(value, text):
    assert number(value) == text


def test_a_claim_in_place_of_the_title_is_not_dropped():
    with pytest.raises(LemmaLensError, match="starts with its title"):
        Report("T", "?").add(checked("a", "It sorts.", 1))


def test_options_left_unset_are_not_listed():
    report = Report("T", "?", configuration={"model": None, "cases": [{"n": 0, "vocab": None}]})
    assert provenance(report)[:-1] == [("cases", "(n: 0)")]


@pytest.mark.parametrize(("rows", "scrolls"), [(40, False), (41, True)])
def test_a_table_that_scrolls_says_so(rows, scrolls):
    report = Report("T", "?").add("S", Table("t", "", ["n"], [[n] for n in range(rows)]))
    page = to_page(report, outline(report, for_papers=False), in_folder=False)
    assert ('class="scroll tall"' in page) == (f"for all {rows} rows" in page) == scrolls
