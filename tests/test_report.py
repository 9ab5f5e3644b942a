"""What the report says, as a PDF and as a web page."""

import html
import json
import re
import shutil
import zipfile
from argparse import Namespace

import nbformat
import pandas as pd
import papermill
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from playwright.sync_api import sync_playwright

from labutils import load_run, open_run
from labutils.analysis import verdicts
from labutils.analysis.claims import published
from labutils.commands import report as report_command
from labutils.common.files import write_json
from labutils.reporting.claim_rows import claim_row
from labutils.reporting.study_report import study_report
from labutils.runs import run_folder
from labutils.stats import estimate, format_seconds
from labutils.study import notebooks
from support.browser import CHROMIUM
from support.commands import pages_of
from support.runs import REFERENCE, own_copy_of_the_reference, shipped
from support.servers import ROOT

MARKUP = '#read("x") $x$ *y* [a](b) <script>alert(1)</script> {{ 7 * 7 }} &amp;'


def report(run, target):
    report_command.run(Namespace(runs=[run], out=target))
    return target


def words_of(page):
    body = page.read_text().partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]+>", "", body)).split())


def squeezed(text):
    """A PDF breaks its lines where it likes."""
    return re.sub(r"[\s\N{SOFT HYPHEN}-]", "", text)


def with_only(folder, *kept):
    manifest = run_folder.read_manifest(folder)
    manifest.plan = {name: entry for name, entry in manifest.plan.items() if name in kept}
    write_json(folder / run_folder.MANIFEST, manifest)
    for file in (folder / "findings").iterdir():
        if file.stem not in kept:
            file.unlink()
    lines = (folder / "trials.jsonl").read_text().splitlines(keepends=True)
    own = [line for line in lines if json.loads(line)["trial"]["notebook"] in kept]
    (folder / "trials.jsonl").write_text("".join(own))
    return folder


def test_page_one_has_the_subject_the_articles_the_headlines_and_advice_in_seconds():
    first, run = squeezed(pages_of(ROOT / "reports/reference.pdf")[0]), load_run(REFERENCE)
    expected = ["prompt cache", "prefill", "raised the context", "What to do"]
    expected += [text for article in published().articles.values() for text in (article.title, article.publisher)]
    for name, claim in published().claims.items():
        if claim.headline:
            outcome = run.outcomes[name]
            assert re.search(r"\d (m?s|minutes)\b", outcome.advice)
            expected += [claim.published_text, outcome.estimate.text(outcome.unit), outcome.advice]
    assert [text for text in expected if squeezed(text) not in first] == []


def test_the_references_speedup_is_judged_at_the_articles_size_on_a_pretrained_model():
    run = load_run(REFERENCE)
    speedup = run.outcomes["speedup"]
    assert speedup.tokens == pytest.approx(13_220, abs=5) and speedup.n >= 3 and not speedup.below_scale
    assert not run.manifest.models["main"].builtin


def test_both_forms_hold_every_explanation_and_finding_and_none_is_stale(tmp_path):
    pdf = squeezed(" ".join(re.sub(r"\d+$", "", page) for page in pages_of(ROOT / "reports/reference.pdf")))
    page = squeezed(words_of(report(REFERENCE, tmp_path / "out.HTML")))
    for name, findings in list(load_run(REFERENCE).findings.items())[1:]:
        tagged = [cell.source for cell in shipped(name).cells if "report" in cell.metadata.get("tags", [])]
        prose = [item.text for item in findings.items.values() if item.kind == "prose"]
        assert "**The test.**" in prose[0] and ("**The claim.**" in prose[0] or not findings.claims)
        assert all(any(cell.endswith(text) for cell in tagged) for text in prose)
        for item in findings.items.values():
            text = re.sub(r"[*`]|#+ ", "", item.text) if item.kind == "prose" else item.text
            assert squeezed(text) in pdf and squeezed(text) in page, text
    for noise in ["1× to 1×", "e+0", "nan", "None"]:
        assert not re.search(rf"(?<![a-z]){re.escape(noise)}(?![a-z])", words_of(tmp_path / "out.HTML"))
    assert "{" not in page  # as from a string that lacks its f


def test_disagreements_come_before_the_sections():
    pages = pages_of(ROOT / "reports/reference.pdf")
    assert "Where this run and the articles disagree" in pages[1] and "Adding a new tool last" in pages[1]
    assert squeezed(published().claims["breaks-small"].statement) in squeezed(pages[1])


@pytest.mark.parametrize("name", notebooks.discover())
def test_a_saved_notebook_shows_its_first_looks_and_sane_progress(name):
    cells = [cell for cell in nbformat.read(REFERENCE / "notebooks" / f"{name}.ipynb", 4).cells if "outputs" in cell]
    for cell in cells:
        if re.search(r"\bsns\.", cell.source):
            assert any("image/png" in output.get("data", {}) for output in cell.outputs)
        assert not re.search(r"Trial \d+ of|reading -", "".join(output.get("text", "") for output in cell.outputs))


def test_every_figure_is_saved_as_a_png_too():
    drawings = list((REFERENCE / "figures").glob("*.svg"))
    assert len(drawings) > 8 and all(file.with_suffix(".png").read_bytes()[:4] == b"\x89PNG" for file in drawings)


def test_a_run_with_no_headline_opens_with_what_it_measured(tmp_path):
    run = with_only(own_copy_of_the_reference(tmp_path / "run"), "00_setup", "05_cache_visibility")
    first = pages_of(report(run, tmp_path / "out.pdf"))[0]
    assert "What this run measured" in first and "gave a count of cached tokens" in first
    assert "not measured" not in first and "761" not in first
    commands = re.findall(r"<pre>(.*?)</pre>", report(run, tmp_path / "out.html").read_text())
    assert len(commands) == 2 and any("ONLY=speedup,prefix_break," in command for command in commands)


def test_each_untested_claim_stands_once_under_one_command_for_its_group(tmp_path):
    untested = {name: each.needs for name, each in load_run(REFERENCE).outcomes.items() if not each.estimate}
    page = report(REFERENCE, tmp_path / "out.html").read_text().partition("Claims that this run did not test")[2]
    commands = list(map(html.unescape, re.findall(r"<pre>(.*?)</pre>", page)))
    assert sorted(commands) == sorted(published().needs[need].command for need in set(untested.values()) - {""})
    assert len(untested) > len(commands) > 2 and all(page.count(f">{name}<") == 1 for name in untested)


def test_the_commands_for_untested_claims_name_real_options_and_notebooks():
    options = re.search(r"OPTIONS := (.*?)\nGIVEN", (ROOT / "Makefile").read_text(), re.S)[1].split()
    for need in published().needs.values():
        given_to_make = dict(re.findall(r"\b([A-Z_]+)=(\S+)", need.command.partition("make study")[2]))
        assert set(given_to_make) <= set(options)
        assert given_to_make.get("ONLY", "setup") in [name[3:] for name in notebooks.discover()]
    assert {claim.needs for claim in published().claims.values()} <= {"", *published().needs}


def test_users_text_stays_text_in_both_forms(tmp_path, monkeypatch):
    folder = with_only(own_copy_of_the_reference(tmp_path / "run"), "00_setup")
    monkeypatch.chdir(tmp_path)
    cells = [
        nbformat.v4.new_markdown_cell("# Title\n\nSome **bold** <img src=x> [words](http://x.invalid)"),
        nbformat.v4.new_code_cell('run.say("a", text)'),
        nbformat.v4.new_markdown_cell("## An experiment that did not run"),
        nbformat.v4.new_code_cell('if False: run.say("b", text)'),
    ]
    for cell in cells[::2]:
        cell.metadata["tags"] = ["report"]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "20_mine.ipynb")
    run = open_run("20_mine", MARKUP, folder)
    run.say("a", MARKUP)
    run.table("cells", pd.DataFrame({"a": [MARKUP]}), MARKUP)
    run.figure("figure", pyplot.subplots()[1], MARKUP)
    run.finish()

    page = report(folder, tmp_path / "out.html")
    assert not re.search(r"<script|<img src=x|x\.invalid|href=", page.read_text())
    for text in (words_of(page), " ".join(pages_of(report(folder, tmp_path / "out.pdf")))):
        assert squeezed(text).count(squeezed(MARKUP)) == 7  # twice on page one, and then each of the five
        assert "Some bold <img src=x> words" in text and "did not run" not in text


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
@pytest.mark.parametrize("width", [1280, 375])
def test_the_page_stands_alone_and_fits_the_window(tmp_path, width):
    file = report(REFERENCE, tmp_path / "out.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])
        page = browser.new_page(viewport={"width": width, "height": 720})
        loaded = []
        page.on("request", lambda request: loaded.append(request.url))
        page.goto(file.as_uri())
        assert [url for url in loaded if not url.startswith("data:")] == [file.as_uri()]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") > 8


@pytest.mark.parametrize(
    ("claim", "values", "context", "verdict", "reasons"),
    [
        ("speedup", [458], {"tokens": 13_220}, "reproduced", "at least 380.5× is “reproduced”"),
        ("speedup", [458], {"tokens": 2_001}, "same effect", "takes a prompt of the article's length"),
        ("speedup", [458], {"tokens": 13_220, "builtin": True}, "same effect", "takes a real model"),
        ("speedup", [100], {"tokens": 13_220}, "same effect", "“reproduced” needs at least 380.5×"),
        ("prefill-2.7x", [2.1, 2.5, 2.6], {}, "same effect", "needs 2.2× to 3.3× over the whole range"),
        ("warmup", [0.4, 0.9], {}, "not reproduced", "under 20 ms"),
        ("warmup", [0.4, 0.9], {"builtin": True}, "inconclusive", "built-in model is so small"),
        ("tenth-second", [0], {"tokens": 2_001}, "inconclusive", "shorter one cannot refute"),
        ("harmless-events", [0], {}, "same effect", "not idling"),
    ],
)
def test_a_verdict_gives_the_rule_that_decided(claim, values, context, verdict, reasons):
    row = claim_row(verdicts.judge(claim, estimate(values), **context))
    assert row["verdict"] == verdict and reasons in row["reasons"]


@pytest.mark.parametrize(("speedups", "is_said"), [([500, 600], True), ([1.0, 1.1], False)])
def test_what_a_result_means_is_said_only_if_it_was_found(tmp_path, speedups, is_said):
    folder = own_copy_of_the_reference(tmp_path / "run")
    run = open_run("20_mine", "Mine", folder)
    run.judge("speedup", [500], meaning="it works.")
    run.judge("speedup", speedups, meaning="it works.")
    run.finish()
    assert ("What it means: it works." in words_of(report(folder, tmp_path / "out.html"))) == is_said


def test_every_claim_that_cannot_be_reproduced_says_why():
    assert [
        name for name, claim in published().claims.items() if bool(claim.reproduced) == bool(claim.never_reproduced)
    ] == []


def test_a_run_of_format_1_is_described_by_the_tests_that_it_had(tmp_path):
    archive = shutil.copy(ROOT / "tests/data/format-1.zip", tmp_path)
    run = load_run(archive)
    row = claim_row(run.outcomes["warmup"])
    assert "×" in row["measured"] and "÷ a later one" in row["measure"] and "earlier rule" in row["reasons"]
    stored = [name for name in zipfile.ZipFile(archive).namelist() if name.endswith(".svg")]
    assert len(study_report(run).drawings) == len(stored) > 5
    text = squeezed(words_of(report(archive, tmp_path / "old.html")))
    items = [item for findings in run.findings.values() for item in findings.items.values()]
    assert [item.text for item in items if squeezed(item.text) not in text] == []


@given(st.floats(1e-4, 1e6))
def test_a_time_is_written_as_people_say_it(seconds):
    number, unit = format_seconds(seconds).split()
    length = {"ms": 0.001, "s": 1, "minutes": 60, "hours": 3_600}[unit]
    value = float(number.replace(",", ""))
    assert value * length == pytest.approx(seconds, rel=0.006) and value <= 1_000


@pytest.mark.parametrize("name", notebooks.discover())
def test_papermill_has_a_type_and_a_description_for_every_parameter(name):
    (cell,) = [cell for cell in shipped(name).cells if "parameters" in cell.metadata.get("tags", [])]
    parameters = papermill.inspect_notebook(notebooks.discover()[name])
    assert len(parameters) == len(cell.source.splitlines())
    assert all(each["inferred_type_name"] != "None" and each["help"].endswith(".") for each in parameters.values())
