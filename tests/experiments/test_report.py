"""Report content, and escaping of user-supplied text in every format."""

import base64
import csv
import hashlib
import html
import io
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selftrain import Variant, compare
from selftrain.experiments.reports.charts import compute_binned_miou, compute_ticks
from selftrain.experiments.reports.tables import print_comparison, render_csv, render_latex
from tests.toys import Toy, create_toy_data

HTML_SENTENCE = (
    "</p></script><script>document.title='ran'</script>"
    "<img src=x onerror=\"document.title='ran'\"><b>bold</b> &amp; é"
)
SPREADSHEET_FORMULA = '=HYPERLINK("x");+1'
LATEX_MACRO = r'[9cm]\input{x} 50% a_b & $c$ # ^^5c "><img src=x>' + "\x1b[2J"


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("report")


@pytest.fixture(scope="module")
def comparison(output_directory):
    train, test = create_toy_data()
    first_row, *remaining_rows = test.annotations.rows
    return compare(
        train,
        test.replace_rows([attrs.evolve(first_row, sentence=HTML_SENTENCE), *remaining_rows]),
        output_directory,
        backbones={SPREADSHEET_FORMULA: Toy},
        recipes=["paper"],
        variants=[Variant(LATEX_MACRO, {"views": "V"})],
        seeds=2,
        epochs=1,
        rounds=1,
        settings={"student_epochs": 1},
        augmented=True,
        quiet=True,
    )


@pytest.fixture(scope="module")
def report_path(comparison, output_directory):
    return output_directory / "report.html"


class ParsedPage(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.texts.append(text)


def assert_html_is_escaped(page):
    assert HTML_SENTENCE in page.texts
    assert "selftrain comparison" in page.texts[:3]  # an injected script would change the title
    assert page.tags.count("script") == 1
    assert not {"img", "link", "iframe"} & set(page.tags)
    assert not {"src", "onerror"} & page.attributes


def test_html_report_has_all_sections_and_no_external_resources(report_path):
    markup = report_path.read_text(encoding="utf-8")
    page = ParsedPage(markup)
    assert_html_is_escaped(page)
    assert not re.search(r"https?:|url\(|\bnan\b", markup)
    titles = ["mIoU against confidence", "mIoU by moment length", "mIoU by moment position"]
    assert {*titles, "Backbone loss", "whole video", "random span"} <= set(page.texts)
    assert page.tags.count("article") == 6


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_html_in_sentence_is_not_executed_in_browser(report_path, tmp_path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"  # as root, Chromium starts only without it
    report_uri = report_path.as_uri()
    process = subprocess.run(
        [
            "chromium",
            *flags.split(),
            f"--user-data-dir={tmp_path}",
            "--enable-logging=stderr",
            report_uri,
        ],
        capture_output=True,
        encoding="utf-8",
        timeout=180,
        check=True,
    )
    assert_html_is_escaped(ParsedPage(process.stdout))
    assert ":CONSOLE" not in process.stderr  # the embedded script ran without errors


@pytest.mark.parametrize("delimiter", ",;")
def test_csv_escapes_spreadsheet_formulas(comparison, delimiter):
    for row in csv.reader(io.StringIO(render_csv(comparison)), delimiter=delimiter):
        for cell in row:
            assert re.fullmatch(r"-[\d.]+", cell) or not re.match(r'[\s"]*[=+@-]', cell)


def test_csv_contains_scores_and_gains(comparison, output_directory):
    with (output_directory / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    test_rows = [row for row in rows if row["recipe"] and row["input"] == "test"]
    assert [float(row["mIoU"]) for row in test_rows] == [
        row["mIoU"] for row in comparison.as_json()["results"]
    ]
    gain = comparison.results[1].gains["control"]
    assert float(test_rows[1]["gain over control low"]) == round(gain.low, 2)
    assert {row["input"] for row in rows} == {"test", "wrong video", "augmented input"}
    assert (rows[-2]["backbone"], rows[-2]["note"]) == ("fixed span", "chosen with the labels")


def test_latex_escapes_user_commands(comparison):
    latex = render_latex(comparison)
    template_commands = "begin end centering small hline caption pm"
    escapes = "textbackslash textasciicircum textasciitilde textless textgreater textbar"
    assert set(re.findall(r"\\([a-zA-Z]+)", latex)) <= {
        *template_commands.split(),
        *escapes.split(),
    }
    assert not re.search(r"(?<!\\)[%#_]|[\^\x1b]", latex)
    assert r"{[}9cm{]}\textbackslash{}input\{x\} 50\% a\_b \& \$c\$" in latex
    for table in latex.split(r"\begin{tabular}")[1:]:
        rows = [line for line in table.splitlines() if line.endswith(r"\\")]
        assert {row.count(" & ") + 1 for row in rows} == {table.index("}") - 1}


def test_terminal_output_escapes_control_characters(comparison, capsys):
    print_comparison(comparison)
    output = capsys.readouterr().out
    assert "\x1b" not in output
    assert r"[9cm]\input{x}" in output


def test_miou_by_confidence_averages_ties(comparison):
    result = comparison.results[0]
    evaluation = attrs.evolve(result.runs[0].trials["test"], ious=[0.9, 0.1, 0.2, 0.6])
    predictions = [(0, 1, confidence) for confidence in (0.8, 0.1, 0.5, 0.5)]
    run = attrs.evolve(result.runs[0], trials={"test": evaluation}, answers=predictions)
    assert attrs.evolve(result, runs=[run]).compute_miou_by_confidence() == pytest.approx(
        [10, 40, 40, 90]
    )


def test_binned_miou_matches_expected_values():
    ious, fractions = np.array([0.5, 0.25, 0.75, 1]), np.array([0.05, 0.3, 0.4, 1.2])
    series, labels = compute_binned_miou({"a": ious}, fractions, (0, 10, 30, 50, 100))
    assert series == {"a": [(0, 50), (1, None), (2, 50), (3, 100)]}
    assert labels[2] == "30–50%\nn=2"


def test_content_security_policy_allows_exactly_the_embedded_script(report_path):
    markup = report_path.read_text(encoding="utf-8")
    (script,) = re.findall("<script>(.*?)</script>", markup, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assert f"script-src 'sha256-{digest}'" in markup


def test_html_escapes_names_in_elements_and_attributes(report_path):
    markup = report_path.read_text(encoding="utf-8")
    name = f"{SPREADSHEET_FORMULA} paper [{LATEX_MACRO}]".replace("\x1b", r"\x1b")
    assert name in ParsedPage(markup).texts
    assert name in map(html.unescape, re.findall('title="([^"]*)"', markup))


@given(st.floats(-1e9, 1e9), st.floats(0, 1e9))
def test_ticks_enclose_range_with_at_most_8_values(low, extent):
    ticks = compute_ticks(low, low + extent)
    tolerance = 1e-6 * (ticks[-1] - ticks[0])
    assert 2 <= len(ticks) <= 8
    assert ticks[0] - tolerance <= low <= low + extent <= ticks[-1] + tolerance
