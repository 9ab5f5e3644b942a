"""What needs no server: --help, the reports, and the explorer's controls with 50 runs on disk."""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from labutils.explorer import Explorer
from support import servers, talks
from support.browser import explorer_page
from support.commands import labutils

REFERENCE = servers.ROOT / "data/reference"


def show(name, seconds):
    print(
        f"{name:<50}median {1000 * median(seconds):6.0f} ms, slowest {1000 * max(seconds):6.0f} ms, n = {len(seconds)}"
    )


def timed(name, action, values):
    seconds = []
    for value in values:
        started = time.perf_counter()
        action(value)
        seconds.append(time.perf_counter() - started)
    show(name, seconds)


def turn(name, control, values):
    timed(name, lambda value: setattr(control, "value", value), values)


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    timed("labutils --help", lambda _: labutils("--help", cwd=scratch), range(5))
    make = ["make", "-s", "report", f"RUN={REFERENCE}", f"OUT={scratch}/a.pdf"]
    timed("make report", lambda _: subprocess.run(make, cwd=servers.ROOT, check=True, capture_output=True), range(3))
    timed("labutils report, five runs", lambda _: labutils("report", *[REFERENCE] * 5, cwd=scratch), range(3))

    for number in range(50):
        shutil.copytree(REFERENCE, f"data/runs/run-{number:02d}")
    explorer = Explorer()
    browse, what_if, unread = explorer.browse, explorer.what_if, [(name,) for name in explorer.picker.options[1:]]
    turn("Browse: a run not read before", explorer.picker, unread[:15])
    turn("Browse: experiment", browse.experiment, browse.experiment.options[::-1])
    browse.experiment.value = "three_conversations"  # the largest
    turn("Browse: sort 900 samples", browse.sort, browse.sort.options[1:])
    turn("Browse: log axis", browse.log_y, [False, True] * 5)
    explorer.tabs.selected_index = 1
    turn("What if: a run not read before", explorer.picker, unread[15:30])
    turn("What if: length slider", what_if.sliders["length"], range(10_000, 260_001, 25_000))

    for turns in (5, 50, 300):
        Path("data/recordings").mkdir(exist_ok=True)
        talks.write(Path(f"data/recordings/{2 * turns} requests.jsonl"), talks.conversation(turns, words=460))
    explorer.tabs.selected_index = 3
    picker = explorer.recordings.recording
    turn("Recordings: 100 or 10 requests, not read before", picker, picker.options[1:])
    turn("Recordings: back to 600 requests, 270 MB", picker, picker.options[:1])
    turn("Recordings: show text", explorer.recordings.show_text, [True, False] * 3)

    # From the key press until the new chart is on the page.
    with explorer_page(Path(scratch)) as page:
        page.get_by_role("tab", name="What if").click()
        page.get_by_text("seconds waited").wait_for()
        handle = page.locator(".widget-slider", has_text="Break position").locator(".noUi-handle")
        watch = """() => { window.answer = new Promise(done => addEventListener("keydown", () => {
            const started = performance.now(), images = [...document.querySelectorAll(".widget-image")];
            const chart = images.find(image => image.offsetParent);
            setTimeout(() => done(Infinity), 10000);
            chart.addEventListener("load", () => done(performance.now() - started), {once: true});
        }, {once: true, capture: true})) }"""
        seconds = []
        for key in ["Home", "End"] * 5:
            time.sleep(1)
            page.evaluate(watch)
            handle.press(key)
            seconds.append(page.evaluate("window.answer") / 1000)
        show("What if: slider, in Chromium", seconds)
