import re
import shutil

import pandas as pd
import pytest
from playwright.sync_api import expect

from labutils import load_run
from labutils.explorer import Explorer
from labutils.explorer.browse import SIGNALS
from labutils.stats import format_quantity
from support import fakes, talks
from support.browser import CHROMIUM, explorer_page
from support.servers import ROOT


@pytest.fixture
def workspace(finished_run, tmp_path, monkeypatch):
    shutil.copytree(finished_run, tmp_path / "data/runs/mine")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH, or LABUTILS_CHROMIUM")
def test_in_jupyterlab_a_slider_and_a_switch_of_runs_change_the_numbers(workspace):
    with explorer_page(workspace) as page:
        for name, folder in [("mine", workspace / "data/runs/mine"), ("reference", ROOT / "data/reference")]:
            page.locator("select[multiple]").select_option(name)
            cold = load_run(folder).experiment("cases_a_to_e").query("case == 'A: cold'").prefill_s.median()
            expect(page.locator(".widget-html table").first).to_contain_text(format_quantity(cold))

        page.get_by_role("tab", name="What if").click()
        summary = page.locator("table", has_text="seconds waited")
        expect(summary).to_contain_text("92.0%")
        page.locator(".widget-slider", has_text="Break position").locator(".noUi-handle").press("Home")
        expect(summary).not_to_contain_text("92.0%")
        before = summary.inner_text()
        page.locator("select[multiple]").select_option("mine")
        expect(summary).not_to_have_text(before, use_inner_text=True)

        page.get_by_role("tab", name="Recordings").click()
        expect(page.get_by_text("There is no recording")).to_be_visible()

        expect(page.locator(".jp-CodeCell .jp-InputPrompt").last).to_have_text("[3]:")
        assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0


def test_every_experiment_and_signal_draws_or_says_why_not(workspace):
    explorer = Explorer()
    browse = explorer.browse
    assert explorer.picker.value == ("mine",)
    explorer.picker.value = ("mine", "reference")
    assert len(browse.experiment.options) >= 12
    browse.log_x.value = True
    for experiment in browse.experiment.options:
        for signal in SIGNALS.values():
            browse.experiment.value, browse.signal.value = experiment, signal
            assert bool(browse.message.value) == (browse.signal.value == "cached_reported")  # Ollama 0.24 has none


def test_exports_hold_the_filtered_and_sorted_samples(workspace):
    browse = Explorer().browse
    browse.experiment.value = "three_conversations"
    browse.case.value, browse.sort.value, browse.descending.value = "rewrites", "wait_s", True
    browse.export_csv.click()
    browse.export_png.click()
    table = pd.read_csv(next(workspace.glob("reports/exports/*.csv")))
    assert len(table) == 100 and set(table.case) == {"rewrites"} and table.wait_s.is_monotonic_decreasing
    assert next(workspace.glob("reports/exports/*.png")).read_bytes().startswith(b"\x89PNG")


def test_a_median_never_spans_two_endpoints(workspace):
    browse = Explorer().browse
    browse.experiment.value, browse.signal.value = "three_requests", "wait_s"
    medians = browse.tables.value.partition("behind them")[0]
    assert medians.count(">cold<") == 2 and "through /v1" in medians


def test_a_broken_run_hides_the_old_numbers(workspace):
    (workspace / "data/runs/<b>odd.zip").write_text("not a zip")
    explorer = Explorer()
    explorer.picker.value = ("mine",)
    explorer.picker.value = ("<b>odd.zip",)
    assert "&lt;b&gt;odd.zip is neither" in explorer.about.value
    assert explorer.browse.widget.children[-1].layout.display == "none"


def test_what_if_marks_extrapolation(workspace):
    explorer = Explorer()
    explorer.tabs.selected_index = 1
    panel = explorer.what_if
    assert "Extrapolating" in panel.summary.value
    panel.sliders["head"].value, panel.sliders["length"].value = 1000, 5000
    assert "Extrapolating" not in panel.summary.value


def reused_share(live, text):
    live.prompt.value = text
    live.send.click()
    reused, reread = (
        re.findall(f'class="{kind}"[^>]*>([^<]*)', live.answer.value)[-1] for kind in ("reused", "reread")
    )
    return len(reused) / len(reused + reread)


def test_live_colours_follow_what_the_server_did(workspace, ollama):
    live = Explorer().live
    text = live.prompt.value * 3
    live.host.value, live.model.value = ollama, "builtin"
    try:
        assert reused_share(live, text) < 0.5
        assert reused_share(live, f"{text} <script>") > 0.9 and "<script>" not in live.answer.value
        assert "inferred from the time" in live.answer.value
        assert reused_share(live, f"X{text}") < 0.5
        with fakes.serving(fakes.hosted("forgetful", lambda total, _: fakes.deepseek_usage(total, 0))) as url:
            live.host.value, live.model.value = url, ""
            assert reused_share(live, text) == reused_share(live, text) == 0
    finally:
        live.close()


def test_the_recordings_panel_explains_a_break_and_quotes_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = talks.conversation(1)
    changed = [{"role": "system", "content": talks.SYSTEM.replace("Be brief.", "<b>loud</b>")}, *second["messages"][1:]]
    panel = Explorer([talks.write(tmp_path / "r.jsonl", [first, second | {"messages": changed}])]).recordings
    assert panel.which.value == "1: system_prompt_edit" and panel.chart.widget.value
    assert "loud" not in panel.detail.value
    panel.show_text.value = True
    assert "&lt;b&gt;loud" in panel.detail.value
