"""Usage logs: however they are spelled, and whether the analysis finds what was planted."""

import gzip
import json
import math
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from labutils.common.errors import LabError
from labutils.traffic.logs import measures
from labutils.traffic.logs.file_kinds import kind_of
from labutils.traffic.logs.inputs import read_inputs, read_turns
from labutils.traffic.logs.resampling import Resampled
from labutils.traffic.logs.text_tables import measures_as_text
from labutils.traffic.logs.usage import spellings
from support import logs
from support.data import unpacked_data

LOG, _ = logs.planted(12, 15)
HEADER = "conversation,time,prompt_tokens,cached_tokens"


@pytest.fixture
def read(tmp_path):
    def read(*lines):
        (tmp_path / "log").write_bytes("\n".join(lines).encode())
        return read_turns([tmp_path / "log"])

    return read


def csv(log=LOG, **options):
    return log.to_csv(index=False, **options)


def grouped(mark):
    return LOG.assign(
        **{n: LOG[n].map(lambda v: f"{v:,}".replace(",", mark)) for n in ("prompt_tokens", "cached_tokens")}
    )


def nested(row):
    usage = {"prompt_tokens": row.pop("prompt_tokens"), "details": {"cached_tokens": row.pop("cached_tokens")}}
    return json.dumps({"usage": usage, "tools": ["a tool"] * row.pop("tool_count"), **row}, default=str)


def measured(table):
    return measures.measures_table(Resampled(measures.conversation_sums(table))).set_index("key")


SPELLINGS = {
    "semicolons and decimal commas": csv(sep=";", decimal=","),
    "German throughout": csv(grouped("."), sep=";", decimal=",", date_format="%d.%m.%Y %H:%M:%S"),
    "thousands commas": csv(grouped(",")),
    "thousands spaces and tabs": csv(grouped("\u202f"), sep="\t"),
    "counts as floats": csv(LOG.astype({"cached_tokens": float})),
    "other headers": csv(LOG.rename(columns={"conversation": "Session ID", "prompt_tokens": " INPUT-TOKENS"})),
    "title, BOM, CRLF, empty rows": '\ufeffUsage, by "request\r\n\r\n' + csv(lineterminator="\r\n,,\r\n\r\n"),
    "shuffled": csv(LOG.sample(frac=1, random_state=0)),
    "American dates": csv(date_format="%m/%d/%y %I:%M:%S %p"),
    "British dates": csv(date_format="%d/%m/%y %H:%M:%S"),
    "month names": csv(date_format="%a, %d %b %Y %H:%M:%S GMT"),
    "Japanese dates": csv(date_format="%Y年%m月%d日 %H:%M:%S"),
    "another zone": csv(LOG.assign(time=LOG.time + pd.Timedelta(hours=9)), date_format="%Y-%m-%dT%H:%M:%S.000+09:00"),
    "date and clock apart": csv(LOG.assign(date=LOG.time.dt.date, time=LOG.time.dt.time)),
    "epoch milliseconds": csv(LOG.assign(time=LOG.time.astype("datetime64[ms]").astype(int))),
    "a spreadsheet's days": csv(LOG.assign(time=(LOG.time - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1))),
    "wait in milliseconds": csv(LOG.assign(ttft_ms=1000 * LOG.ttft_s).drop(columns="ttft_s")),
    "effort in capitals": csv(LOG.assign(effort=LOG.effort.where(LOG.index % 2 == 0, LOG.effort.str.upper()))),
    "no leading zeros": re.sub(r"(?<=[,/ ])0(?=\d[/:])", "", csv(date_format="%m/%d/%Y %I:%M:%S %p")),
    "a spreadsheet's month names": csv(date_format="%d-%b-%y %H:%M:%S"),
    "JavaScript's dates": csv(
        LOG.assign(time=LOG.time + pd.Timedelta(hours=9)), date_format="%a %b %d %Y %H:%M:%S GMT+0900 (JST)"
    ),
    "Go's dates": csv(date_format="%Y-%m-%d %H:%M:%S +0000 UTC"),
    "Apache's dates": csv(date_format="%d/%b/%Y:%H:%M:%S +0000"),
    "Kibana's dates": csv(date_format="%b %d, %Y @ %H:%M:%S.000"),
    "two files end to end": csv(LOG[:95]) + csv(LOG[95:]),
    "a JSON array": LOG.to_json(orient="records", indent=2, date_format="iso"),
    "an API's list": '{"data": ' + LOG.to_json(orient="records", date_format="iso") + "}",
    "Anthropic's names": csv(
        LOG.assign(input_tokens=3, cache_creation_input_tokens=LOG.prompt_tokens - LOG.cached_tokens - 3)
        .rename(columns={"cached_tokens": "cache_read_input_tokens"})
        .drop(columns="prompt_tokens")
    ),
    "Anthropic's names, added up": csv(
        LOG.rename(columns={"cached_tokens": "cache_read_input_tokens", "prompt_tokens": "input_tokens"})
    ),
    "JSON Lines": LOG.to_json(orient="records", lines=True, date_format="iso"),
    "nested JSON Lines": "\n\n".join(map(nested, LOG.to_dict("records"))),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling_changes_nothing(read, spelling):
    plain, other = (
        read(text).drop(columns="predecessor").sort_values(["conversation", "time_s"], ignore_index=True)
        for text in (csv(), SPELLINGS[spelling])
    )
    pd.testing.assert_frame_equal(plain, other, rtol=0, atol=0.001)


@given(st.lists(st.datetimes(pd.Timestamp("2020"), pd.Timestamp("2030")), min_size=1, max_size=5), st.booleans())
def test_clocks_are_read_exactly(moments, twelve_hours):
    layout = "%b %d, %Y %I:%M:%S.%f %p" if twelve_hours else "%Y/%m/%d %H:%M:%S,%f"
    seconds, *_ = spellings.read_times(pd.Series([f"{moment:{layout}}" for moment in moments], dtype=object), True)
    assert seconds == pytest.approx([pd.Timestamp(moment).timestamp() for moment in moments], abs=1e-5, rel=0)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["a,1,500,0", "", "a,2,600,601"], "row 5, cached tokens: it is above the prompt"),
        (["a,1,5000,0", "a,2,1.234,0", "a,3,60000,0"], r"row 4, prompt tokens: it is not a whole number"),
        (["a,1,12.000,0"], r"row 3, prompt tokens: its mark may part thousands or decimals"),
        (["a,1,1.23E+05,0"], "row 3, prompt tokens: it is not a whole number"),
        (["a,1,500,-1"], "row 3, cached tokens"),
        (["a,1,,7"], "row 3, prompt tokens: every request needs a count"),
        (["a,1,500,0", "Total,,500,0"], "row 4, time: it is empty"),
        (["a,1,500,0", "a,2,1,500,0"], "row 4 has more cells than the header"),
        (
            ["a,01/02/2024 10:00,5,0", "a,02/01/2024 10:00,6,0"],
            "row 3, time: day and month",
        ),
        (["a,13/02/2024,5,0", "a,14/02/2024,5,0", "a,02/15/2024,6,0"], "row 5, time"),
        (["a,23:59:00,5,0"], "row 3, time: it is not a date and time"),
        (["a,2026-01-01 25:00,5,0"], "row 3, time"),
        ([], "no request with tokens under the header"),
    ],
)
def test_a_doubtful_cell_stops_with_its_row(read, rows, message):
    with pytest.raises(LabError, match=message):
        read("A title", HEADER, *rows)


def test_other_refusals(read):
    with pytest.raises(LabError, match="no column gives the cached tokens"):
        read("conversation,time,prompt_tokens", "a,1,5")
    with pytest.raises(LabError, match=r"row 2, joules: its mark"):
        read(f"{HEADER},joules".replace(",", ";"), "a;1;500;0;1.234")
    with pytest.raises(LabError, match="row 3 is not a JSON object"):
        read('{"conversation": 1, "time": 1, "prompt_tokens": 5, "cached_tokens": 0}', "", '{"conversation"', "")


def test_input_tokens_that_may_or_may_not_hold_the_cached_ones_are_refused(read):
    rows = ["a,1,900,0", "a,2,900,300", "a,3,1000,300"]
    with pytest.raises(LabError, match="may or may not include"):
        read("conversation,time,input_tokens,cache_read_input_tokens", *rows)
    apart = read("conversation,time,uncached_input_tokens,cache_read_input_tokens", *rows)
    assert apart.prompt_tokens.tolist() == [900, 1200, 1300]


def with_failures(**cells):
    return csv(pd.concat([LOG, LOG[:30].assign(time=LOG.time + pd.Timedelta(seconds=1), **cells)]))


DEBRIS = {
    "failed requests": ({"a.csv": with_failures(prompt_tokens=0, cached_tokens=0)}, "had no tokens.*: 30"),
    "failed with no counts": ({"a.csv": with_failures(prompt_tokens="", cached_tokens="")}, "had no tokens.*: 30"),
    "failed with a status": ({"a.csv": with_failures(cached_tokens=0, status="429")}, "status of a failed request: 30"),
    "timed out": ({"a.csv": with_failures(cached_tokens=0, status="Timeout")}, "status of a failed request: 30"),
    "rotation by date": ({"a.csv": csv(LOG[95:]), "a.csv-20261012.gz": csv(LOG[:95])}, "joined: 1"),
    "overlapping exports": ({"a.csv": csv(LOG[:120]), "b.csv": csv(LOG[80:], sep=";")}, "repeated another row.*: 40"),
    "rotation": ({"a.csv": csv(LOG[95:]), "a.csv.1.gz": csv(LOG[:95])}, "joined: 1"),
    "blank on a miss": ({"a.csv": csv(LOG.replace({"cached_tokens": {0: ""}}))}, "read as misses"),
    "CSV beside JSON Lines": (
        {"a.csv": csv(LOG[:95]), "b.jsonl": LOG[95:].to_json(orient="records", lines=True, date_format="iso")},
        "joined",
    ),
    "a cut line": ({"a.csv": csv() + "c1,2026-12-01 10:00:00,150500,1499"}, "cut off: 1"),
    "a cut JSON line": ({"a.jsonl": SPELLINGS["JSON Lines"] + '{"conversation": "c1", "prompt_tok'}, "cut off: 1"),
    "a stranger": ({"a.csv": csv(), "prices.csv": "item,price\nfig,3\n", "settings.json": "{}"}, "were not read: 1"),
}


@pytest.mark.parametrize("debris", DEBRIS)
def test_debris_changes_nothing_and_is_accounted_for(read, tmp_path, debris):
    files, notice = DEBRIS[debris]
    (tmp_path / "logs").mkdir()
    for name, text in files.items():
        (tmp_path / "logs" / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    found = read_inputs([tmp_path / "logs"])
    assert re.search(notice, " ".join(found.notices))
    pd.testing.assert_frame_equal(measured(found.tables[0]), measured(read(csv())))


@pytest.mark.parametrize("last", ["a,2,150500,1499", "a,2,150500,", "a,2,15", "a,2"])
def test_a_last_line_that_is_cut_makes_no_false_break(read, last):
    assert len(read(HEADER, "a,1,150000,0", last)) == 1
    assert len(read(HEADER, "a,1,150000,0", "a,2,150500,1499", "")) == 2
    assert len(read(HEADER, "a,1,150000,0", "a,2,150500,0")) == 2


@pytest.mark.parametrize("nothing", ["NULL", "-", "", "None", "undefined", "n/a", "<null>", "[None]", "(not set)"])
def test_requests_with_no_conversation_count_only_towards_the_totals(read, nothing):
    named = LOG.conversation.isin(["c1", "c2", "c3", "c4"])
    mixed = measured(read(csv(LOG.assign(conversation=LOG.conversation.where(named, nothing))))).value
    assert mixed["breaks"] == measured(read(csv(LOG[named]))).value["breaks"]
    assert mixed["uncached"] == measured(read(csv())).value["uncached"]


def test_the_shared_cases_have_their_listed_answers(tmp_path):
    folder = unpacked_data("audit-cases.tar.xz", tmp_path) / "logs"
    for names in (["clean"], ["failed_rows"], ["duplicate_rows"], ["blank_on_miss"], ["rotated_2", "rotated_1"]):
        table = read_turns([folder / f"{name}.csv" for name in names])
        assert table.predecessor.count() == 280
        assert measured(table).value[["breaks", "uncached"]].round(3).tolist() == [0.168, 0.287]
    assert read_turns([folder / "mixed_usage.jsonl"]).outcome.tolist() == ["start", "append"] * 2
    assert read_turns([folder / "prompt_text_beside_usage.jsonl"]).prompt_tokens.tolist() == [900, 1000]


@pytest.mark.parametrize(
    ("content", "seems"),
    [
        (b"", "empty"),
        (b"SQLite format 3\0", "SQLite database"),
        (b"PK\x03\x04", "spreadsheet"),
        (csv().encode("utf-16"), "UTF-16"),
        (b"<!doctype html>", "web page"),
        (b'{\n  "theme": "dark"\n}', "JSON in a layout"),
        (b"Dear diary", "text with no header"),
    ],
    ids=range(7),
)
def test_any_other_file_is_named_for_what_it_seems_to_be(tmp_path, content, seems):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(LabError, match=f"seems to be .*{seems}.* We read .*HAR.*Claude Code"):
        read_turns([tmp_path / "file"])


def test_an_ambiguous_date_passes_where_the_order_is_the_same(read):
    assert read(HEADER, "a,02/02/2024,900,800", "a,01/02/2024,800,0").outcome.tolist() == ["append", "start"]


def test_a_recording_is_not_a_log(tmp_path):
    (tmp_path / "talk.jsonl").write_text('{"ts": 1, "client": "pi", "request": {"model": "m"}}\n')
    assert kind_of(tmp_path / "talk.jsonl").name == "recording"


def test_an_empty_cached_cell_is_unknown(read):
    table = read(HEADER, "007,1,1000,0", "007,2,2000,", "007,3,3000,2000", "7,4,1000,0")
    assert table.outcome.tolist() == ["start", "unknown", "append", "start"]
    assert math.isnan(table.cached_tokens[1]) and math.isnan(table.reread_tokens[1])
    assert measured(table).value.to_dict() == {"uncached": 3000 / 5000, "breaks": 0, "longer-is-higher": 2 / 4}


def test_threads_keep_accounts_and_models_apart(read):
    table = read(f"{HEADER},account,model", "a,1,900,0,NA,x", "a,2,300,0,NA,y", "a,3,300,0,b,x", "a,4,990,900,NA,x")
    assert table.predecessor.fillna(-1).tolist() == [-1, -1, -1, 0]
    assert table.account[0] == "NA"


@pytest.mark.parametrize("block", [1, 16, 128, 528, 1024])
def test_rounding_to_blocks_is_not_a_break(read, block):
    log, broke = logs.planted(20, block=block)
    assert ((read(csv(log)).outcome == "break") == broke).all() and broke.sum() > 20


@pytest.mark.parametrize("step", [512, 1024])
def test_steps_that_count_from_an_offset_are_not_breaks(read, step):
    log, broke = logs.planted(20, block=1)
    offset = 128 * (pd.factorize(log.conversation)[0] % 4)
    log["cached_tokens"] = ((log.cached_tokens - offset - 100) // step * step + offset).clip(lower=0)
    assert ((read(csv(log)).outcome == "break") == broke).all()


def test_round_prompts_are_not_taken_for_blocks(read):
    rows = [f"a,{turn},{1000 * turn},{1000 * max(0, turn - 2)}" for turn in range(1, 20)]
    assert read(HEADER, *rows).reread_tokens[1:].tolist() == [1000] * 18


def test_intervals_hold_the_planted_rates(read):
    steady, changed = np.mean(list(logs.BREAK_RATES.values())), logs.BREAKS_AFTER_CHANGE
    share = 1 - (1 - logs.CHANGE_RATE) ** 2
    rival, dsh = (share * changed + (1 - share) * logs.BREAK_RATES[name] for name in ("Pi", "deepseek-harness"))
    truth = pd.Series(
        {"steady": steady, "changed": changed, "change-risk": changed / steady, "tool-turns": logs.CHANGE_RATE}
        | {"break-rate": rival / dsh}
    )
    found = [measured(read(csv(logs.planted(150, 40, seed)[0]))).loc[truth.index] for seed in range(30)]
    held = sum(truth.between(table.low, table.high) for table in found)
    assert held.min() >= 26
    assert (sum(table.high - table.low for table in found) / len(found) < truth).all()  # nor merely by being wide


def test_pooling_many_conversations_keeps_the_interval(read, monkeypatch):
    table = read(csv(logs.planted(900, 12)[0]))
    exact = measured(table).loc["steady"]
    monkeypatch.setattr("labutils.traffic.logs.resampling.MAX_ROWS", 200)
    pooled = measured(table).loc["steady"]
    assert len(measures.conversation_sums(table)) == 200 and (pooled.value, pooled.conversations) == (exact.value, 900)
    assert pooled.high - pooled.low == pytest.approx(exact.high - exact.low, rel=0.2)


def test_a_few_long_conversations_give_no_interval(read):
    summary = measures.overall_measures(read(csv(logs.planted(4, 500)[0])))
    assert len(summary) > 10 and summary.low.isna().all() and summary.high.isna().all()
    assert set(measures_as_text(summary)["95% interval"]) == {"too few cases"}


def test_equal_clients_are_not_told_apart(read):
    table = read(csv(logs.planted(240, 20)[0]))
    conversation, random = pd.factorize(table.conversation)[0], np.random.default_rng(0)
    dealt = [table.assign(client=(random.permutation(240) % 8)[conversation].astype(str)) for _ in range(12)]
    found = pd.DataFrame([measured(each).loc["uncached-range"] for each in dealt])
    assert (found.value > 1.1).all() and (found.low == 1).sum() >= 11
    slow = table.assign(cached_tokens=table.cached_tokens.where(table.client != "Pi", 0.6 * table.cached_tokens))
    assert measured(slow).low["uncached-range"] > 3


def test_the_summary_names_no_account_and_invents_no_row(read):
    table = read(csv(logs.planted(60)[0]))
    assert "accounts" in measured(table).index
    assert "secret" not in measures.conversation_sums(table).to_csv() + measures.overall_measures(table).to_csv()
    bare = measured(read(csv(logs.planted(60)[0].iloc[:, :4])))
    assert not {"change-risk", "unexplained", "tool-turns", "energy", "wait", "uncached-range"} & set(bare.index)
