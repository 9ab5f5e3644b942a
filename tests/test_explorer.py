"""The explorer's panels, driven in the kernel. test_explorer_page.py drives them in a browser."""

import html
import json
import os
import re
import shutil
import subprocess
import sys

import nbformat
import pandas as pd
import plotly.graph_objects as go
import pytest
from hypothesis import given
from hypothesis import strategies as st

from labutils import load_run
from labutils.analysis.claims import published
from labutils.explorer import Explorer
from labutils.explorer.medians import SIGNALS, group
from labutils.explorer.open_runs import OpenRun
from labutils.explorer.recordings import highlighted
from labutils.explorer.widgets import NumberField
from labutils.runs.saved_run import read_run
from labutils.stats import format_quantity
from support import talks
from support.runs import REFERENCE, shipped, unpacked
from support.servers import ROOT


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    unpacked(ROOT / "tests/data/format-2.zip", tmp_path / "data/runs/mine")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def opened(name, *runs):
    explorer = Explorer()
    explorer.picker.value = runs or ("reference",)
    explorer.open(getattr(explorer, name))
    return getattr(explorer, name)


def words(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def figure(panel):
    """Plotly's own classes refuse any property that it does not know."""
    return go.Figure(json.loads(panel.chart.figure))


def test_it_opens_on_the_headlines_beside_the_published_values():
    explorer = Explorer([REFERENCE])
    assert explorer.tabs.selected_index == 0
    cards = [words(card) for card in re.findall(r'class="lab-card".*?</button>', explorer.findings.claims.html)]
    for card, outcome in zip(cards, load_run(REFERENCE).headlines, strict=True):
        assert f"Published: {published().claims[outcome.id].published_text}" in card
        assert f"Here: {format_quantity(outcome.measured, outcome.unit)} {outcome.verdict.replace('_', ' ')}" in card
        assert f"at {outcome.tokens:,} tokens" in card
    assert "On smollm2" in cards[0] and "On the built-in model" in cards[2]
    assert explorer.findings.claims.html.count("<tr data-choice") == len(published().claims)


@pytest.mark.parametrize("run", [REFERENCE, ROOT / "tests/data/format-1.zip"], ids=["reference", "format 1"])
def test_every_claim_leads_to_its_evidence_or_to_what_it_needs(run):
    findings = Explorer([run]).findings
    for name, outcome in load_run(run).outcomes.items():
        findings.claims.value = name
        assert not findings.message.value and published().claims[name].statement in words(findings.verdict.value)
        has_chart = findings.chart.layout.display != "none"
        if run == REFERENCE or not outcome.estimate:
            assert has_chart == (outcome.evidence == "live"), name
            assert bool(findings.evidence.value) == bool(outcome.estimate), name


def test_the_samples_behind_a_claim_give_its_value():
    explorer = Explorer([REFERENCE])
    explorer.findings.claims.value = "speedup"
    assert "<img" in explorer.findings.evidence.value
    explorer.findings.to_browse.click()
    seconds = explorer.browse.shown.pivot_table(index="trial", columns="case", values="prefill_s", aggfunc="median")
    speedup = (seconds["A: cold"] / seconds["B: repeated"]).median()
    assert explorer.tabs.selected_index == 1
    assert speedup == pytest.approx(load_run(REFERENCE).outcomes["speedup"].measured)


def test_experiments_have_titles_and_a_sentence_and_every_chart_is_valid():
    browse = opened("browse", "mine", "reference")
    assert len(browse.experiment.options) == 21
    for title, name in browse.experiment.options:
        browse.experiment.value = name
        assert "_" not in title and "?" in title and html.unescape(figure(browse).layout.title.text) == title
        assert re.match(r"[A-Z][^`_]{40,}\. ", words(browse.about.value)), name


@pytest.mark.parametrize(
    ("code", "about"),
    [
        ("# Two lines\n# of comment.\ndef lengths_swept(trial):\n    pass", "Two lines of comment."),
        ('def lengths_swept(\n    trial,\n):\n    """Its docstring. More."""\n', "Its docstring."),
        ("def lengths_swept(trial):\n    pass", "Under the heading."),
    ],
)
def test_a_users_experiment_is_described_by_their_notebook(workspace, code, about):
    saved = read_run(REFERENCE)
    saved.findings = {"20_mine": saved.findings["01_speedup"]}
    cells = [
        nbformat.v4.new_markdown_cell("## My sweep\n\nUnder the *heading*. More."),
        nbformat.v4.new_code_cell(code),
    ]
    (workspace / "notebooks").mkdir()
    nbformat.write(nbformat.v4.new_notebook(cells=cells), workspace / "notebooks/20_mine.ipynb")
    experiment = OpenRun("mine", saved).experiments["lengths_swept"]
    assert (experiment.title, experiment.about) == (f"{saved.findings['20_mine'].title} › My sweep", about)


def test_colour_is_for_the_case_and_shape_for_the_run():
    browse = opened("browse", "mine", "reference")
    browse.experiment.value = "grow_and_break"
    named = {trace.name: trace for trace in figure(browse).data if trace.name}
    cases = [named[case] for case in ("growth", "normal turn", "head break")]
    shapes = {name.split()[1][:-1]: trace.marker.symbol for name, trace in named.items() if "measured:" in name}
    assert len({trace.marker.color for trace in cases}) == 3 and len(set(shapes.values())) == 2
    for trace in cases:
        assert list(trace.marker.symbol) == [shapes[re.search(r"\((\w+),", text)[1]] for text in trace.text]
    browse.case.value = "head break"
    assert figure(browse).data[0].marker.color == named["head break"].marker.color


def test_the_published_marks_and_ours_each_say_their_size():
    names = [trace.name or "" for trace in figure(opened("browse", "mine")).data]
    assert any(name.startswith("published") and "13,220 tokens" in name for name in names)
    assert any(re.match(r"measured: mine, \d,\d{3} tokens", name) for name in names)


@pytest.mark.parametrize(
    ("experiment", "variants"),
    [("three_requests", 2), ("broken_and_fixed", 24), ("replay_break", 5), ("cases_a_to_e", 1)],
)
def test_a_median_never_spans_requests_that_were_set_up_differently(experiment, variants):
    run = OpenRun("reference", read_run(REFERENCE))
    medians = group(run.samples(experiment), [run]).medians("wait_s")
    assert medians.variant.nunique() == variants and not medians.variant.str.contains("[0-9a-f]{12}").any()
    assert medians["count"].sum() == len(run.samples(experiment))


def test_a_users_own_number_is_swept_and_their_text_stays_text():
    browse = opened("browse")
    samples = read_run(REFERENCE).experiment("cases_a_to_e").assign(run="reference")
    own = samples.assign(
        case="<a href='x'>$a$</a>", rules=samples.request * 10, tone=samples.repeat.map("<b>{}".format)
    )
    browse.runs = [OpenRun("reference", read_run(REFERENCE), {"cases_a_to_e": own})]
    browse.refresh()
    assert figure(browse).layout.xaxis.title.text == "rules"
    assert (
        not re.search("<a href|<b>", browse.chart.figure + browse.tables.value) and "&lt;b&gt;" in browse.chart.figure
    )


def test_a_request_with_no_place_in_the_sweep_is_drawn_too():
    browse = opened("browse")
    browse.experiment.value = "one_edit_swept"
    assert {"cold", "edited"} <= {trace.name for trace in figure(browse).data}
    browse.case.value = "cold"
    cold = load_run(REFERENCE).experiment("one_edit_swept").query("case == 'cold'").prefill_s.median()
    assert [trace.x for trace in figure(browse).data if trace.name == "cold"] == [(cold,)]


def test_what_is_left_out_of_a_chart_comes_with_the_true_reason():
    browse = opened("browse")
    browse.signal.value = "cached_reported"
    assert "did not report" in browse.about.value and "The samples" in browse.tables.value
    browse.signal.value = next(iter(SIGNALS))
    samples = browse.runs[0].samples("cases_a_to_e").assign(disturbed=True)
    browse.runs = [OpenRun("reference", read_run(REFERENCE), {"cases_a_to_e": samples})]
    browse.clean_only.value = True
    assert "Every one of these trials was disturbed" in browse.message.value


def test_no_error_blanks_a_panel_or_leaves_old_numbers(monkeypatch):
    browse = opened("browse")
    with monkeypatch.context() as patch:
        patch.setattr("labutils.explorer.browse.group", lambda *_: {}["<oops>"])
        browse.descending.value = True
    assert "KeyError" in browse.message.value and "&lt;oops" in browse.message.value
    assert browse.results.layout.display == "none"
    browse.descending.value = False
    assert not browse.message.value and browse.results.layout.display is None


def test_an_export_holds_the_filtered_and_sorted_samples(workspace):
    browse = opened("browse")
    browse.experiment.value = "three_conversations"
    browse.case.value, browse.sort.value, browse.descending.value = "rewrites", "wait_s", True
    browse.export_csv.click()
    table = pd.read_csv(next(workspace.glob("reports/exports/*.csv")))
    assert len(table) == 300 and set(table.case) == {"rewrites"} and table.wait_s.is_monotonic_decreasing


def test_a_broken_newest_run_gives_way_to_the_newest_good_one(workspace, capsys):
    os.utime(workspace / "data/runs/mine/trials.jsonl", (1e9, 1e9))
    (workspace / "data/runs/<b>odd.zip").write_text("not a zip")
    explorer = Explorer()
    assert explorer.picker.value == ("mine",) and "&lt;b&gt;odd.zip is neither" in explorer.about.value
    assert "lab-card" in explorer.findings.claims.html
    assert load_run().name == "mine" and "odd.zip is neither" in capsys.readouterr().out
    explorer.picker.value = ("<b>odd.zip",)
    assert explorer.findings.results.layout.display == "none" and "Pick a run" in explorer.findings.message.value


def test_a_run_with_no_findings_says_so_once_and_gives_a_command_that_can_be_pasted(workspace):
    shutil.rmtree(workspace / "data/runs/mine/findings")
    explorer = Explorer()
    assert explorer.about.value.count("findings file is gone") == 1
    explorer.findings.claims.value = "speedup"
    assert "make study RUN=data/runs/mine<" in explorer.findings.verdict.value
    explorer.open(explorer.browse)
    assert "has findings" in explorer.browse.message.value


def test_what_if_opens_on_a_marked_preset_with_the_published_value():
    panel = opened("what_if")
    assert panel.preset.value == "92% cached"
    assert re.search(r"49 of 50 turns 92\.0% .*× 2\.7× no break", words(panel.summary.value))
    panel.fields["position"].slider.value = 0.5
    assert panel.preset.value == "Your own" and "2.7×" not in panel.summary.value
    panel.preset.value = "Break at turn 200"
    assert "a break in 1 of 200 turns" in panel.summary.value and panel.preset.value == "Break at turn 200"


def test_what_if_takes_the_model_measured_nearest_and_gives_times_as_people_say_them():
    panel = opened("what_if")
    assert "On the built-in model" in figure(panel).layout.title.text
    assert "for the built-in model" in panel.summary.value and "Extrapolating" not in panel.summary.value
    panel.fields["length"].box.value = "12,000"
    assert "for smollm2" in panel.summary.value and " minutes" in panel.summary.value
    panel.model.value, panel.fields["length"].box.value = "smollm2-135m-16k", "200,000"
    assert "rough guesses" in panel.summary.value and " hours" in panel.summary.value
    assert figure(panel).layout.yaxis.title.text == "total wait (hours)"


@pytest.mark.parametrize(
    ("field", "typed", "value"),
    [("length", text, 60_000) for text in ("60,000", "60000", " 60 000 ", "60.000", "60k", "60K")]
    + [("length", "12,345", 12_345), ("position", "0.5%", 0.005), ("position", "12,5 %", 0.125)]
    + [("position", text, 0.5) for text in ("50%", "50", "50.0 %")],
)
def test_what_if_takes_a_number_as_typed(field, typed, value):
    panel = opened("what_if")
    panel.fields[field].box.value = typed
    assert getattr(panel._conversation(), field) == value and not panel.message.value


@pytest.mark.parametrize(
    ("field", "typed"), [("length", "6,00"), ("length", "999,999"), ("position", "half"), ("head", "")]
)
def test_what_if_refuses_what_it_cannot_take_and_shows_no_old_numbers(field, typed):
    panel = opened("what_if")
    before = panel.fields[field].box.value
    panel.fields[field].box.value = typed
    assert f"“{typed}” is not one" in panel.message.value and panel.results.layout.display == "none"
    panel.fields[field].box.value = before
    assert not panel.message.value


@given(st.integers(0, 260_000), st.integers(0, 10_000))
def test_a_number_field_reads_back_what_it_shows(count, hundredths):
    for value, options in [(count, {"high": 260_000}), (hundredths / 10_000, {"high": 1, "is_share": True})]:
        shown, typed = NumberField("a", 0, **options), NumberField("b", 0, **options)
        shown.set(value)
        typed.box.value = shown.box.value
        assert typed.value == pytest.approx(value) and not typed.problem


@pytest.mark.parametrize(
    ("first_break", "reason"),
    [
        ("300", "ends at turn 50, before the break at turn 300"),
        ("1", "Turn 1 cannot break"),
        ("0", "repeat only after"),
    ],
)
def test_what_if_says_why_a_break_does_not_happen(first_break, reason):
    panel = opened("what_if")
    panel.fields["first_break"].box.value = first_break
    assert reason in panel.summary.value and "in 0 of" not in panel.summary.value


def test_recordings_open_on_the_costliest_break_and_quote_only_when_asked(workspace):
    requests = list(talks.conversation(3))[:4]
    for request in requests[2:]:  # a late, cheap change
        request["messages"] = [*request["messages"]]
        request["messages"][3] = talks.user(requests[1]["messages"][3]["content"][:-8] + "different")
    requests[3]["messages"][0] = {"role": "system", "content": talks.SYSTEM.replace("Be brief.", "<b>loud</b>")}
    panel = Explorer([talks.write(workspace / "r.jsonl", requests)]).recordings
    labels = [
        re.fullmatch(r"Request (\d): .*, ([\d,]+) tokens read again.*", label) for label, _ in panel.which.options
    ]
    costs = [int(label[2].replace(",", "")) for label in labels]
    assert [label[1] for label in labels] == ["3", "2"] and costs[0] > costs[1] and panel.which.index == 0
    assert "loud" not in panel.detail.value + panel.chart.figure and "uncached (tokens)" in panel.summary.value
    assert sum(trace.y[3] for trace in figure(panel).data[:2]) == figure(panel).data[-1].y[0]
    panel.show_text.value = True
    marks = [words(mark) for mark in re.findall("<mark>(.*?)</mark>", panel.detail.value)]
    assert marks == ["Be brief.", "<b>loud</b>"]

    (workspace / "data/recordings").mkdir()
    (workspace / "data/recordings/bad.jsonl").write_text("hello\n")
    panel.refresh()
    panel.recording.label = "bad.jsonl"
    assert "No chat request" in panel.message.value and panel.which.label == "none"


@given(st.text("ab <&", max_size=30), st.text("ab <&", max_size=30))
def test_highlighting_keeps_the_text_and_marks_any_difference(before, after):
    marked = highlighted(before, after)
    assert [html.unescape(re.sub("</?mark>", "", text)) for text in marked] == [before, after]
    assert ("<mark>" in "".join(marked)) == (before != after)


def test_the_first_screen_waits_for_no_slow_import():
    cell = shipped("explore").cells[0].source
    code = f"{cell}\nimport sys; print({{'matplotlib', 'scipy', 'plotly'}} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"
