"""`labutils audit` on what may be traces or usage logs. These need pandas, which is slow to import."""

import sys
from pathlib import Path

import msgspec
import pandas as pd

from labutils.common.errors import LabError
from labutils.traffic.audit.findings import explanations
from labutils.traffic.logs import breakdowns, measures, turns
from labutils.traffic.logs.inputs import Inputs
from labutils.traffic.logs.text_tables import titled_tables, totals_as_text
from labutils.traffic.logs.usage.agent_formats import formats, usual_folders


def folders_with_logs() -> list[Path]:
    folders = [folder for folder in usual_folders() if next(folder.rglob("*.jsonl"), None)]
    if not folders:
        homes = [home for agent in formats().agents.values() for home in agent.homes if home.startswith("~")]
        raise LabError(f"There are no logs in {', '.join(homes)}. If yours lie elsewhere, name their folder.")
    return folders


def print_counts(table: pd.DataFrame, read: Inputs, as_json: bool) -> None:
    if as_json:
        sys.stdout.buffer.write(_as_json(table, read.notices) + b"\n")
        return
    print(totals_as_text(table), "", sep="\n")
    for title, rows in titled_tables(table, read.has_usage).items():
        print(title, *explanations.aligned_lines(rows), "", sep="\n")


def _as_json(table: pd.DataFrame, notices: list[str]) -> bytes:
    def records(frame: pd.DataFrame) -> msgspec.Raw:
        return msgspec.Raw(frame.to_json(orient="records", double_precision=15).encode())

    shown = table[["predecessor", "outcome", "cause", "prompt_tokens"]].join(
        table[["cached_tokens", "reread_tokens"]].round().astype("Int64")
    )
    return msgspec.json.encode(
        {
            "requests": records(shown.reset_index()),
            "measures": records(measures.overall_measures(table)),
            "totals": msgspec.Raw(breakdowns.totals(table).to_json().encode()),
            "notices": notices,
            "by_model": records(breakdowns.by_model(table)),
            "by_cause": records(breakdowns.by_cause(table)),
            "costliest_breaks": records(breakdowns.costliest_breaks(table).reset_index()),
            "by_depth": records(turns.by_depth(table)),
        }
    )
