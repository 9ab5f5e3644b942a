"""What `labutils audit` shows of traces and usage logs."""

import pandas as pd

from labutils.stats import written
from labutils.traffic import production, turns
from labutils.traffic.findings import Rows


def of(table: pd.DataFrame) -> dict[str, Rows]:
    depths = [["depth", "follow-ups", "big breaks", "their share of re-read", "mean big re-read", "median new tokens"]]
    for row in turns.by_depth(table).itertuples():
        sizes = (written(row.big_break_share, "%"), written(row.mean_big_reread), written(row.median_new_tokens))
        depths.append([row.depth, f"{row.follow_ups:,}", f"{row.big_breaks:,}", *sizes])
    measures = production.printed(production.summary(table))
    return {
        "By depth (a big break re-reads over half of its prompt)": depths,
        "Overall (cached tokens: reported in a usage log, expected from hashes in traces)": [
            list(measures.columns),
            *measures.to_numpy().tolist(),
        ],
    }
