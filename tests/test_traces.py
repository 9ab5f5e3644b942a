"""Hash traces: the reader, the table of turns, and the download (against a loopback stand-in for GitHub)."""

import json
import shutil
import subprocess
from os.path import commonprefix
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from labutils import open_run
from labutils.analysis.cost_model import CostModel
from labutils.common.errors import LabError
from labutils.traffic import plots
from labutils.traffic.logs import download, load_trace_tables, measures, resampling, traces, turns
from support import fakes
from support.data import shared
from support.runs import own_copy_of_the_reference


def requests_of(prompts):
    return [
        {"t": 10 * n, "model": "m", "in": 64 * len(ids) + 7, "hash_ids": list(ids)} for n, ids in enumerate(prompts)
    ]


def write_trace(file, requests, **formatting):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"block_size": 64, "requests": requests}, **formatting))
    return file


@pytest.fixture(scope="module")
def public():
    return traces.read_traces(shared("claude-code-traces.tar.xz"))


def test_the_public_traces_give_an_independent_script_s_table(public):
    table = turns.by_depth(public)
    assert len(public) == 49_334
    assert table.follow_ups.tolist() == [2_313, 8_671, 21_826, 15_751]
    assert (100 * table.pure_appends / table.follow_ups).round(1).tolist() == [92.5, 96.3, 97.8, 97.7]
    assert table.big_breaks.tolist() == [69, 204, 296, 185]
    assert (100 * table.big_break_share).round(1).tolist() == [61.6, 92.9, 98.7, 95.8]
    assert table.mean_big_reread.round().tolist() == [17_031, 31_419, 80_473, 194_225]
    assert table.median_new_tokens.tolist() == [517, 605, 657, 714]


def test_the_stored_sums_are_small_and_give_the_same_rates(public):
    stored = resampling.pack_sums(measures.conversation_sums(public))
    assert sum(len(table.to_json(orient="table")) for table in (stored, measures.workload(public))) < 145_000
    fleet = resampling.Resampled(resampling.unpack_sums(stored))
    rate = measures.estimate_of(measures.measures_table(fleet), "depth-rate")
    assert (rate.value, rate.low, rate.high) == pytest.approx((185 / 15_751, 0.0100, 0.0134), abs=0.0004)
    assert round(1000 * fleet.ratio("soon big", "soon").value, 1) == 3.8
    assert round(1000 * fleet.ratio("late big", "late").value) == 371


# Ids such as 1, 12 and 123 share their first bytes without being equal.
EDITS = st.lists(st.tuples(st.integers(0, 4), st.lists(st.sampled_from([1, 2, 12, 123]), max_size=6)), min_size=1)


@given(EDITS, st.sampled_from([{}, {"separators": (",", ":")}, {"indent": 2, "sort_keys": True}]))
def test_comparing_bytes_agrees_with_comparing_lists(tmp_path_factory, edits, formatting):
    prompts = [[]]
    for dropped, added in edits:
        prompts.append(prompts[-1][: max(0, len(prompts[-1]) - dropped)] + added)
    file = write_trace(tmp_path_factory.getbasetemp() / "one.json", requests_of(prompts), **formatting)
    table = traces.read_traces(file)
    for before, ids, row in zip(prompts, prompts[1:], table[1:].itertuples(), strict=False):
        shared = len(commonprefix([before, ids]))
        lost = min(len(before), len(ids)) - shared
        assert (row.cached_tokens, row.reread_tokens) == (64 * shared, 0 if lost == 1 else 64 * lost)
        assert row.outcome == ("append" if ids[: max(0, len(before) - 1)] == before[:-1] else "break")


def test_a_sub_agent_follows_only_itself(tmp_path):
    first, second = requests_of([[1, 2], [1, 2, 3]])
    for name in "ab":
        write_trace(tmp_path / f"{name}.json", [first, {"t": 5, "requests": requests_of([[7], [7, 8]])}, second])
    table = traces.read_traces(tmp_path)
    assert table.predecessor.fillna(-1).tolist() == [-1, -1, 1, 0, -1, -1, 5, 4]
    assert table.time_s[:4].tolist() == [0, 5, 15, 10]


@pytest.mark.parametrize("form", ["checkout", "zip", "gztar", "xztar"])
def test_the_publisher_s_checkout_and_archives_of_it(tmp_path, form):
    checkout = tmp_path / "checkout"
    for name in "ba":
        write_trace(checkout / "traces" / f"{name}.json", requests_of([[1, 2, 3], [4, 5, 6]]))
    (checkout / "settings.json").write_text("{}")
    (checkout / "traces" / "._a.json").write_bytes(b"\0\5\26\7")
    path = checkout if form == "checkout" else shutil.make_archive(tmp_path / "all", form, tmp_path, "checkout")
    assert traces.is_traces(path)
    assert traces.read_traces(path).reread_tokens.fillna(-1).tolist() == [-1, 192, -1, 192]


def test_recordings_are_not_traces(tmp_path):
    request = {"messages": [{"role": "user", "content": '{"block_size": 64, "hash_ids": [1]}'}]}
    (tmp_path / "1_body.json").write_text(json.dumps(request))
    (tmp_path / "talk.jsonl").write_text(json.dumps({"request": request}))
    assert not any(map(traces.is_traces, [tmp_path, *tmp_path.iterdir(), tmp_path / "absent"]))


@pytest.mark.parametrize(
    ("old", "new"), [("]}]}", "]"), ("[1, 2, 3]", "null"), ("[1, 2, 3]", "[1]"), ("2, 3", '2, "x"'), ('"in"', '"inn"')]
)
def test_a_damaged_file_is_named(tmp_path, old, new):
    text = write_trace(tmp_path / "good.json", requests_of([[1, 2], [1, 2, 3]])).read_text()
    (tmp_path / "spoilt.json").write_text(text.replace(old, new))
    with pytest.raises(LabError, match=r"spoilt\.json .* damaged"):
        traces.read_traces(tmp_path)


@pytest.mark.parametrize("form", ["zip", "gztar", "xztar"])
def test_a_cut_off_archive_is_named(tmp_path, form):
    for number in range(9):
        write_trace(tmp_path / "in" / f"{number}.json", requests_of([range(number, 9_000, 3)]))
    archive = Path(shutil.make_archive(tmp_path / "cut", form, tmp_path / "in"))
    archive.write_bytes(archive.read_bytes()[:-300])
    with pytest.raises(LabError, match=archive.name):
        traces.read_traces(archive)


def test_bucket_tops_are_inclusive_and_unknown_is_not_zero():
    table = turns.turns_table(
        prompt_tokens=[32_000, 32_000, 128_000, 128_001, 128_001],
        predecessor=[None, 0, 1, 2, 3],
        cached_tokens=[0, 16_000, None, 0, 128_001],
    )
    assert table.outcome.tolist() == ["start", "break", "unknown", "break", "append"]
    counts = turns.by_depth(table)[["follow_ups", "known", "big_breaks"]]
    assert counts.to_numpy().T.tolist() == [[1, 0, 1, 2], [1, 0, 0, 2], [0, 0, 0, 1]]  # exactly half is not big
    both = turns.join_tables([table.assign(conversation="a")] * 2)
    assert both.predecessor.iloc[-1] == 8 and both.conversation.nunique() == 2


def test_predicted_waits_are_the_cost_model_s_and_figures_need_no_depth(tmp_path):
    prompts = [range(100), range(130), range(50, 250), range(50, 400)]
    table = traces.read_traces(write_trace(tmp_path / "t.json", requests_of(prompts)))
    cost = CostModel(0.1, 1e-3, 1e-7, 1e-5, longest=20_000)
    waits = measures.predicted_waits(measures.workload(table), cost)
    each = cost.seconds(table.cached_tokens, table.prompt_tokens)
    expected = {"first request": each[0], "pure append": each[1] + each[3], "big break": each[2]}
    assert waits.predicted_s.to_dict() == pytest.approx(expected)
    assert waits.extrapolated_s.sum() == pytest.approx(each[3])
    sums = measures.conversation_sums(table)
    assert plots.big_breaks_by_depth(sums).get_title("left") == "No follow-up here goes past 128,000 tokens"
    assert "61.6%" in plots.uncached_by_length(sums).get_title("left")


def test_an_empty_table_has_four_depths_and_no_measures():
    assert turns.by_depth(turns.join_tables([])).follow_ups.tolist() == [0] * 4
    assert measures.overall_measures(turns.join_tables([])).empty


@pytest.fixture
def github(tmp_path, monkeypatch):
    """An archive of a commit as GitHub serves it, made by the real git."""
    for number in range(3):
        write_trace(tmp_path / "repo/traces" / f"trace_{number}.json", requests_of([range(number + 1)]))
    (tmp_path / "repo/other.json").write_text("{}")

    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=tmp_path / "repo")

    def archive():
        git("add", ".")
        return git("archive", "--format=tar.gz", "--prefix=kv-cache-tester-94f6046/", git("write-tree").strip())

    git("init", "-q", "--object-format=sha1")
    whole, tree = archive(), git("write-tree", "--prefix=traces/").decode().strip()
    (tmp_path / "repo/traces/trace_1.json").write_text("{}")
    asked, replies = [], []
    faults = {"cut": [(200, whole[: len(whole) // 2])], "altered": [(200, archive())], "limited": [(429, b"")] * 4}

    with fakes.serving(lambda request: asked.append(request) or (replies.pop() if replies else (200, whole))) as url:
        monkeypatch.setenv("LABUTILS_HOME", str(tmp_path / "home"))
        for name, value in {"ARCHIVE": url, "TREE": tree, "RETRIES": download.RETRIES.new(backoff_factor=0)}.items():
            monkeypatch.setattr(download, name, value)
        yield asked, replies, faults


@pytest.mark.parametrize(
    ("fault", "message"),
    [("cut", "not arrive whole|not the pinned"), ("altered", "not the pinned"), ("limited", "wait")],
)
def test_a_download_that_fails_is_never_used(github, fault, message):
    _, replies, faults = github
    replies += faults[fault]
    with pytest.raises(LabError, match=message):
        download.fetch_traces()
    assert download.downloaded_traces() is None
    assert traces.read_traces(download.fetch_traces()).prompt_tokens.tolist() == [71, 135, 199]


def test_the_traces_take_one_request_which_is_retried_and_none_while_they_are_intact(github):
    asked, replies, _ = github
    folder = download.fetch_traces()
    assert download.fetch_traces() == folder and len(asked) == 1
    (folder / "trace_0.json").write_text("{}")
    assert download.downloaded_traces() is None
    replies.append((503, b""))
    assert download.fetch_traces() == folder and len(asked) == 3


def test_only_the_public_traces_are_credited_to_their_publisher(tmp_path):
    run = open_run("09_real_traces", "Traces", own_copy_of_the_reference(tmp_path / "run"), role="depth")
    assert load_trace_tables(run, None, download=False).public
    own = write_trace(tmp_path / "mine.json", requests_of([range(4), range(6), range(8)]))
    assert not load_trace_tables(run, own, download=False).public
