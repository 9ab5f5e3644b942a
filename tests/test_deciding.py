"""Resume points, capacity, a user's own prompt, and comparing settings."""

import json
import random
import re

import msgspec
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from labutils import load_run, tables
from labutils.analysis import what_if
from labutils.analysis.cost_model import CostModel
from labutils.analysis.resume import Edit, Resume
from labutils.common.errors import LabError
from labutils.measure.calibration import calibrate
from labutils.measure.trial import Trial
from labutils.prompts import QUESTION
from labutils.servers.server import ServerOptions, open_connection
from labutils.traffic.own_prompt import read_prompt
from support import fakes, servers, talks
from support.commands import labutils, pages_of

HYBRID = Resume(13_220, (Edit(32, 516, False), Edit(532, 5_028, False), Edit(5_044, 13_220, True)), "reported")
SLIDING = Resume(6_000, (Edit(32, 33, False), Edit(1_000, 1_001, False), Edit(1_100, 6_000, True)), "reported")
PLAIN = Resume(6_000, (Edit(32, 33, False), Edit(4_500, 4_501, False)), "reported")


def test_the_what_if_follows_the_measured_resume_points():
    assert [HYBRID.cached(20_000 - back, 20_000) for back in (10, 600, 5_000, 12_000)] == [19_484, 16_384, 8_192, 0]
    assert [SLIDING.cached(20_000 - back, 20_000) for back in (10, 900, 1_200)] == [19_990, 19_100, 0]
    assert tables.cost_of_rewrites(PLAIN) == tables.cost_of_rewrites(None) == pytest.approx(2.7, abs=0.1)
    assert tables.cost_of_rewrites(SLIDING) > tables.cost_of_rewrites(HYBRID) > 2 * 2.7
    cost = CostModel(a=0, b=1, c=0, d=0, longest=0)
    clean = what_if.predict(cost, what_if.PRESETS["97% cached"], HYBRID)
    assert (clean.predicted_s == clean.clean_predicted_s).all()


@given(st.sampled_from([HYBRID, SLIDING, PLAIN]), st.integers(0, 50_000), st.integers(0, 50_000))
def test_no_model_reuses_more_than_precedes_the_edit(resume, position, after):
    assert 0 <= resume.cached(position, position + after) <= position


def cached_after_one_edit(url, tokens, back):
    """The server's own count, for a new prompt and a single edit."""
    words = talks.text(tokens - 14, random.random()).split()
    for _ in range(2):
        messages = [{"role": "system", "content": " ".join(words)}, talks.user("hi")]
        reply = requests.post(f"{url}/v1/chat/completions", json={"messages": messages, "max_tokens": 2}).json()
        words[10 - back] = "zzz"
    return reply["timings"]["cache_n"]


@pytest.mark.server
@pytest.mark.long
@pytest.mark.parametrize("form", ["plain", "sliding", "hybrid"])
def test_resume_points_agree_with_llama_servers_own_counts(form, tmp_path):
    with servers.llama_server(servers.builtin_gguf(form), "-c", "16384", "-np", "1") as url:
        labutils("study", "--host", url, "--only", "resume", "--tokens", 10_000, "--run", "run", cwd=tmp_path)
        run = load_run(tmp_path / "run")
        resume = tables.resume_points(run.samples)
        assert (resume.source, resume.is_plain, run.manifest.models["main"].stepped) == (
            "reported",
            *[form == "plain", form != "plain"],
        )
        assert (resume.nearest_lost is None) == (form == "plain")
        distances = [100, 400, 700, resume.furthest_kept - 40, (resume.nearest_lost or 5_000) + 40]
        for back in distances:
            assert resume.cached(10_000 - back, 10_000) == pytest.approx(
                cached_after_one_edit(url, 10_000, back), abs=40
            )
    read = run.samples.prompt_tokens - run.samples.cached_reported
    assert read.sum() < 4 * 10_000
    assert ("costs a whole cold read" in " ".join(pages_of(tmp_path / "run/report.pdf"))) == (form != "plain")


@pytest.mark.server
@pytest.mark.long
def test_three_llama_servers_are_told_apart_by_their_capacity_and_their_settings(tmp_path):
    flags = {
        "one": ["-np", "1", "-cram", "0"],
        "two": ["-np", "2", "-cram", "0"],
        "many": ["-np", "1", "-cram", "2048"],
    }
    for name, own in flags.items():
        with servers.llama_server(servers.builtin_gguf(), "-c", "16384", "--alias", "planted", *own) as url:
            study = ["study", "--host", url, "--only", "capacity", "--tokens", 1_500, "--repeats", 1]
            labutils(*study, "--run", name, cwd=tmp_path)
            if name == "many":
                assert (
                    "--cache-ram was 0, is now 2048" in labutils(*study, "--run", "one", cwd=tmp_path, expect=1).stderr
                )
    kept = [tables.capacity(load_run(tmp_path / name).samples) for name in flags]
    assert [(each.conversations, each.is_limit) for each in kept] == [(1, True), (2, True), (10, False)]
    assert "planted" not in str(load_run(tmp_path / "one").manifest.all_settings)
    labutils("report", *flags, "--out", "all.pdf", cwd=tmp_path)
    text = " ".join(pages_of(tmp_path / "all.pdf"))
    assert "--cache-ram 0 0 2048" in text and "--parallel 1 2 1" in text and "at least 10 conversations" in text
    assert "conversations in turn: back again" in text and "could not be seen" not in text


def test_a_comparison_says_when_settings_cannot_be_seen(tmp_path):
    old = servers.ROOT / "tests/data/format-2.zip"
    labutils("report", old, old, "--out", "a.html", cwd=tmp_path)
    text = (tmp_path / "a.html").read_text()
    assert "could not be seen in A and B" in text and "Nothing that was recorded" not in text


@pytest.mark.server
@pytest.mark.parametrize("has_count", [True, False])
def test_a_trial_that_begins_warm_is_refused_and_fresh_text_is_cold(has_count):
    text = talks.text(9_000, "mine")
    with (
        servers.llama_server(servers.builtin_gguf(), "-c", "16384") as url,
        open_connection(ServerOptions(url)) as unsized,
    ):
        connection = unsized.sized_for(10_000)
        calibration = calibrate(connection)
        if not has_count:
            chat = connection.chat
            connection.chat = lambda *given: msgspec.structs.replace(chat(*given), cached_tokens=None, fields={})
        Trial(connection, calibration).ask("cold", text, QUESTION)
        with pytest.raises(LabError, match=r"began warm.*trial\.fresh"):
            Trial(connection, calibration).ask("cold", text, QUESTION)
        trial = Trial(connection, calibration)
        own = trial.fresh(text)
        cold, again = (trial.ask(case, own, QUESTION) for case in ("cold", "again"))
        assert trial.was_reused(again, cold) and (cold.cached_reported or 0) < 50


PROMPT = "PLANTED helper.\nToday is 6 October 2026.\nRun id: 7f3a9c2e-1111\nTurns used: 4\n" + "".join(
    f"\n# PLANTED {name}\n{talks.text(500, name)}\nWork on Mondays, with Python 3.12.\n" for name in "abc"
)


@pytest.mark.parametrize(
    "content",
    [
        PROMPT,
        "\ufeff" + PROMPT.replace("\n", "\r\n"),
        json.dumps({"messages": [{"role": "system", "content": PROMPT}, talks.user("hi")]}, indent=2),
        json.dumps({"system": [{"type": "text", "text": PROMPT}]}),
        json.dumps({"request": {"instructions": PROMPT, "input": "hi"}}),
    ],
    ids=["text", "windows", "chat", "anthropic", "recorded"],
)
def test_a_prompt_reads_alike_however_it_is_saved(content, tmp_path):
    (tmp_path / "p").write_bytes(content.encode())
    own = read_prompt(tmp_path / "p")
    assert own.changing_lines() == {1: "a date", 2: "an id", 3: "a counter"} and own.sections() == [0, 9, 13]
    moved = own.with_values_moved()
    assert moved.changing_lines() == {} and moved.with_values_changed().lines == moved.lines
    assert all(old != new for old, new in zip(moved.moved, moved.with_values_changed().moved, strict=True))


@pytest.mark.parametrize(
    ("line", "is_id"),
    [
        *((line, True) for line in ("PID 48213", "Session #20931", "job_id 77120", "Trace: tr-48213-x", "run=9041")),
        *((line, False) for line in ("Run 3 tests.", "Avoid 404 pages.", "A valid 200 reply.")),
    ],
)
def test_an_id_is_known_by_its_label(line, is_id, tmp_path):
    (tmp_path / "p").write_text(f"{line}\n{talks.text(200, 0)}")
    assert read_prompt(tmp_path / "p").changing_lines() == ({0: "an id"} if is_id else {})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "is empty"),
        (b"\x89PNG\0PLANTED", "binary"),
        ("PLANTED".encode("utf-16"), "UTF-8"),
        (b"{\\rtf1 PLANTED}", "plain text"),
        (b'{"messages": [{"role": "PLANTED"', "not one whole request"),
        (b'{"PLANTED": 1}', "no system prompt"),
        (b"PLANTED " * 200_000, "over the limit"),
    ],
    ids=range(7),
)
def test_a_bad_prompt_is_refused_before_anything_is_sent(content, message, tmp_path):
    seen = []
    (tmp_path / "p").write_bytes(content)
    with fakes.serving(lambda request: seen.append(request) or (404, {})) as url:
        said = labutils("study", "--host", url, "--prompt", "p", cwd=tmp_path, expect=1).stderr
    assert message in said and "PLANTED" not in said and not seen


@pytest.mark.server
@pytest.mark.long
def test_an_own_prompt_is_priced_and_its_text_stays_out_of_the_run(tmp_path):
    request = {"messages": [{"role": "system", "content": PROMPT * 2}], "tools": [talks.tool("PLANTED")]}
    (tmp_path / "PLANTED.json").write_text(json.dumps(request))
    (tmp_path / "long.txt").write_text(PROMPT * 40)
    with servers.llama_server(servers.builtin_gguf(), "-c", "32768", "-np", "1") as url:
        study = ["study", "--host", url, "--only", "my_prompt", "--repeats", 1, "--prompt"]
        assert "Shorten it" in labutils(*study, "long.txt", cwd=tmp_path, expect=1).stderr
        assert "id_task" not in requests.get(f"{url}/slots").text
        labutils(*study, "PLANTED.json", "--run", "run", cwd=tmp_path)
        files = [file for file in (tmp_path / "run").rglob("*") if file.is_file()]
        assert not [file for file in files if b"PLANTED" in file.read_bytes()]
        text = " ".join(pages_of(tmp_path / "run/report.pdf"))
        assert "PLANTED" not in text and "a date on line 2" in text and re.search(r"the tools [\d.]+ \d+%", text)
        labutils(*study, "PLANTED.json", "--run", "run", "--show-text", cwd=tmp_path)
        assert "Today is 6 October" in " ".join(pages_of(tmp_path / "run/report.pdf"))
    samples = load_run(tmp_path / "run").samples
    read = (samples.prompt_tokens - samples.cached_reported).groupby(samples.case).median()
    assert read["in place"] > 20 * read["moved to the end"] and read["repeated"] < 5
    edits = samples[samples.case == "edited"]
    assert edits.cached_reported.is_monotonic_decreasing and edits.section.nunique() > 3
