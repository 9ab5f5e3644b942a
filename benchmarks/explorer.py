"""The explorer in Chromium, with 50 runs on disk: its first screen, and each control up to the new picture."""

import shutil
import tempfile
import time
from pathlib import Path

from support import talks
from support.browser import choices, explorer_page, menu, open_tab
from support.runs import REFERENCE
from support.timing import show

# Resolves with the time from the next input to the frame after the last change of the panel that follows it.
WATCH = """() => { window.answer = new Promise((done) => {
    let started, painted, quiet = setTimeout(() => done(Infinity), 20000);
    const changes = new MutationObserver(() => {
        if (!started) return;
        requestAnimationFrame(() => setTimeout(() => (painted = performance.now())));
        clearTimeout(quiet);
        quiet = setTimeout(() => { changes.disconnect(); done(painted - started); }, PATIENCE);
    });
    changes.observe(document.querySelector(".lab-explorer .widget-tab-contents"), { childList: true, subtree: true });
    for (const kind of ["keydown", "click", "change"])
        addEventListener(kind, () => (started ??= performance.now()), { once: true, capture: true });
}) }"""


def timed(page, name, action, values, patience_ms=600):
    seconds = []
    for value in values:
        page.evaluate(WATCH.replace("PATIENCE", str(patience_ms)))
        action(value)
        seconds.append(page.evaluate("window.answer") / 1000)
    show(name, seconds)


def pick(control):
    return lambda index: control.select_option(index=index)


with tempfile.TemporaryDirectory() as scratch:
    workspace = Path(scratch)
    for number in range(50):
        shutil.copytree(REFERENCE, workspace / f"data/runs/run-{number:02d}")
    (workspace / "data/recordings").mkdir()
    for turns in (300, 50, 5):
        talks.write(workspace / f"data/recordings/{2 * turns} requests.jsonl", talks.conversation(turns, words=460))

    first_screens = []
    for _ in range(5):
        began = time.perf_counter()
        with explorer_page(workspace):
            first_screens.append(time.perf_counter() - began)
    show("From the command to the first screen", first_screens)

    with explorer_page(workspace) as page:
        page.wait_for_function("window.Plotly")
        time.sleep(2)
        runs = page.locator("select[multiple]")
        timed(page, "Findings: a run not read before", pick(runs), range(1, 11))

        def choose_headline(index):
            page.locator(".lab-card").nth(index).click()
            page.evaluate("window.answer")
            page.get_by_text("All claims", exact=True).click()

        timed(page, "Findings: a headline's evidence", choose_headline, [0, 1, 2, 3] * 2)

        open_tab(page, "Browse")
        experiment = menu(page, "Experiment")
        time.sleep(1)
        timed(page, "Browse: a run not read before", pick(runs), range(11, 21))
        timed(page, "Browse: experiment", pick(experiment), range(len(choices(experiment)))[::-1][:-1])
        experiment.select_option(index=6)  # the largest
        time.sleep(1)
        timed(page, "Browse: sort 900 samples", pick(menu(page, "Sort by")), range(4, 9))
        for count in (2, 50):
            runs.select_option(index=list(range(count)))
            time.sleep(count / 5 + 1)
            timed(
                page, f"Browse: experiment, {count} runs picked", pick(experiment), [0, 3, 5, 6, 12], 600 + 40 * count
            )
        runs.select_option(index=0)

        open_tab(page, "What if")
        time.sleep(2)
        timed(page, "What if: a run not read before", pick(runs), [50])
        handle = page.locator(".widget-slider", has_text="Break position").locator(".noUi-handle")
        timed(page, "What if: a slider", handle.press, ["Home", "End"] * 5)

        open_tab(page, "Recordings")
        time.sleep(1)
        timed(page, "Recordings: 100 requests, not read before", pick(menu(page, "Recording")), [1])
        timed(page, "Recordings: 600 requests of 270 MB, not read before", pick(menu(page, "Recording")), [2], 4_000)
        timed(page, "Recordings: those two again", pick(menu(page, "Recording")), [1, 2] * 3)
