"""The explorer in a real JupyterLab, in Chromium, in a window of 1280×720."""

import shutil
import subprocess

import pytest
from playwright.sync_api import expect

from labutils.explorer.medians import SIGNALS
from support import fakes
from support.browser import CHROMIUM, choices, explorer_page, menu, open_tab
from support.runs import unpacked
from support.servers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium, or LABUTILS_CHROMIUM")]

CHART = ".lab-chart:visible"
BOXES = ".lab-explorer input[type=text]:visible"
# The chart in view has this title and signal, exactly these cases, and marks on the page.
IS_DRAWN = """([title, signal, cases]) => {
    const plot = [...document.querySelectorAll(".js-plotly-plot")].find((each) => each.offsetParent);
    if (!plot || plot.querySelector(".gtitle").textContent !== title) return false;
    const drawn = new Set(plot.data.map((trace) => trace.legendgroup).filter(Boolean));
    return [plot.layout.xaxis, plot.layout.yaxis].some((axis) => axis.title?.text === signal)
        && [...drawn].every((name) => cases.includes(name)) && drawn.size === cases.length
        && plot.querySelectorAll(".scatterlayer .point").length > 0;
}"""


@pytest.fixture
def workspace(tmp_path):
    """A checkout with one run of the user's, and a newer zip that is broken."""
    (tmp_path / "notebooks").mkdir()
    shutil.copy(ROOT / "notebooks/explore.ipynb", tmp_path / "notebooks")
    unpacked(ROOT / "tests/data/format-2.zip", tmp_path / "data/runs/mine")
    (tmp_path / "data/runs/broken.zip").write_text("not a zip")
    (tmp_path / ".gitignore").write_text((ROOT / ".gitignore").read_text() + ".jupyter\njupyter.log\n")
    git(tmp_path, "init")
    git(tmp_path, "add", ".")
    return tmp_path


def git(folder, *arguments):
    return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True, check=True).stdout


@pytest.fixture
def page(workspace):
    with explorer_page(workspace) as page:
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "request", lambda sent: sent.url.startswith(("http://127.0.0.1", "blob:", "data:")) or faults.append(sent)
        )
        yield page
        assert faults == [] and page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0


@pytest.mark.long
def test_every_experiment_case_and_signal_of_two_runs_is_shown(page):
    page.locator("select[multiple]").select_option(["mine", "reference"])
    open_tab(page, "Browse")
    experiments, case, signal = (menu(page, name) for name in ("Experiment", "Case", "Signal"))
    expect(experiments.locator("option")).to_have_count(21)
    shown = 0
    for index, title in enumerate(choices(experiments)):
        experiments.select_option(index=index)
        expect(page.locator(f"{CHART} .gtitle")).to_have_text(title)
        cases = choices(case)[1:]
        for number, wanted in [*enumerate([[name] for name in cases], 1), (0, cases)]:
            case.select_option(index=number)
            for place, (name, label) in enumerate(SIGNALS.items()):
                signal.select_option(index=place)
                if name == "cached_reported":  # Ollama 0.24 gives none
                    expect(page.get_by_text("did not report how many tokens")).to_be_visible()
                    expect(page.locator(".lab-table:visible")).to_have_count(1)
                else:
                    page.wait_for_function(IS_DRAWN, arg=[title, label, wanted], timeout=10_000)
                shown += 1
    assert shown > 350


def test_a_newcomers_first_visit(page, workspace):
    for part in [*page.locator(".lab-card").all(), page.locator(".lab-claims")]:
        expect(part).to_be_in_viewport(ratio=1)
    expect(page.locator(".lab-card").first).to_contain_text("Published: 761×")
    expect(page.locator(".lab-about")).to_contain_text("broken.zip is neither")

    page.locator("select[multiple]").select_option("reference")
    page.locator(".lab-card", has_text="smollm2").first.click()
    page.locator(f"{CHART} .scatterlayer .trace").nth(1).locator(".point").hover(force=True)
    expect(page.locator(f"{CHART} .hovertext")).to_contain_text("A: cold (reference, 13,221 tokens)")
    ticks = page.locator(f"{CHART} .xaxislayer-above")
    before = ticks.text_content()
    page.locator(f"{CHART} [data-title='Zoom in']").click()
    expect(ticks).not_to_have_text(before)

    page.get_by_text("Browse these samples").click()
    menu(page, "Experiment").press("ArrowDown")
    expect(page.locator(f"{CHART} .gtitle")).to_contain_text("shorter prompts")
    menu(page, "Experiment").press("b")  # in JupyterLab, this adds a cell
    assert page.evaluate(
        "(({model, activeCellIndex}) => [model.cells.length, activeCellIndex])(jupyterapp.shell.currentWidget.content)"
    ) == [4, 0]
    page.get_by_text("Export PNG").click()
    expect(page.get_by_text("Saved reports/exports")).to_be_visible()
    assert next(workspace.glob("reports/exports/*.png")).read_bytes().startswith(b"\x89PNG")

    open_tab(page, "What if")
    summary, boxes = page.locator("table", has_text="waiting, predicted"), page.locator(BOXES)
    for box, typed in [(boxes.nth(0), "60,000"), (boxes.nth(5), "50%")]:
        box.fill(typed)
        box.press("Enter")
    expect(summary).to_contain_text("137 of 138 turns49.")
    assert [boxes.nth(0).input_value(), boxes.nth(5).input_value()] == ["60,000", "50%"]
    page.locator(".widget-slider", has_text="Break position").locator(".noUi-handle").press("Home")
    expect(boxes.nth(5)).to_have_value("0%")

    open_tab(page, "Try it live")
    asked, answer = [], fakes.hosted("someone", fakes.deepseek_usage)
    with fakes.serving(lambda request: asked.append(request.raw) or answer(request)) as url:
        page.locator(BOXES).first.fill(url)
        for reused in ("", page.locator("textarea:visible").input_value()):
            page.get_by_role("button", name="Send").dblclick(delay=40)
            expect(page.locator(".lab-text .reused")).to_have_text(reused, timeout=30_000)
        assert sum(b"Today is Monday" in body for body in asked) == 2

    open_tab(page, "Recordings")
    expect(page.get_by_text("There is no recording")).to_be_visible()

    page.evaluate("jupyterapp.commands.execute('notebook:run-all-below')")
    expect(page.locator(".jp-RenderedImage img")).to_be_attached(timeout=60_000)
    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    assert git(workspace, "diff", "--name-only") + git(workspace, "ls-files", "--others", "--exclude-standard") == ""

    page.reload()
    page.locator(".lab-card").first.click(timeout=60_000)
    expect(page.locator(f"{CHART} .scatterlayer .point").first).to_be_attached(timeout=30_000)
