"""What a conversation would cost, by the cost model of a saved run."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from labutils import tables
from labutils.cost import SHORTEST_READ, CostModel
from labutils.errors import LabError

# Experiments that send one plain request at a time to a loaded model.
_FITTED = ("cold_then_warm", "lengths_swept", "cases_a_to_e", "one_edit_swept", "grow_and_break", "three_conversations")


@dataclass(frozen=True)
class Scenario:
    length: int = 27_190  # tokens in the last request
    head: int = 9_060  # tokens in the first
    turn_tokens: int = 370
    first_break: int = 0  # the turn, counted from 1; 0 is never
    break_every: int = 0  # turns from each break to the next; 0 is never again
    position: float = 0.0  # of the change, as a share of the previous prompt


PRESETS = {
    "97% cached": Scenario(),
    "92% cached": Scenario(first_break=2, break_every=1, position=0.9485),
    "Break at turn 2": Scenario(length=82_690, first_break=2),
    "Break at turn 200": Scenario(length=82_690, first_break=200),
}


def fit_waiting(samples: pd.DataFrame, model: str) -> CostModel:
    """A model of the caller's wait, from a run's samples of that model."""
    usable = samples[(samples.model == model) & samples.experiment.isin(_FITTED)]
    usable = usable[usable.prompt_tokens - tables.cached(usable)[0] >= SHORTEST_READ]
    if len(usable) < 6:
        raise LabError(f"This run has too few samples of {model} to fit a cost model. Run the whole study.")
    return tables.cost_model(usable, "wait_s")


def predict(cost: CostModel, scenario: Scenario) -> pd.DataFrame:
    """One row for each turn: its tokens, its predicted wait, and the wait if nothing ever broke."""
    sizes = np.arange(min(scenario.head, scenario.length), scenario.length + 1, scenario.turn_tokens)
    previous = np.concatenate([[0], sizes[:-1]])
    turn = np.arange(1, len(sizes) + 1)
    since = turn - scenario.first_break
    due = (since >= 0) & (since % scenario.break_every == 0) if scenario.break_every else since == 0
    broken = due & (turn > 1) & (scenario.first_break > 0)
    cached = np.where(broken, np.round(previous * scenario.position), previous).astype(int)
    return pd.DataFrame(
        {
            "turn": turn,
            "prompt_tokens": sizes,
            "broken": broken,
            "cached_expected": cached,
            "clean_cached_expected": previous,
            "predicted_s": cost.seconds(cached, sizes),
            "clean_predicted_s": cost.seconds(previous, sizes),
            "extrapolated": sizes > cost.longest,
        }
    )
