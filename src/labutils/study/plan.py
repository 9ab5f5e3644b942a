"""The parameters that a study gives each shipped notebook. What they cost comes from a dry run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from labutils.runs.records import Manifest, Role

MINUTES = 45.0
TOKENS = 13_220
DEPTH = 130_000  # its last three turns lie past 128,000, and it fits a context of 131,072
REPEATS = 6
DEFAULT_SIZES: dict[Role, int] = {"main": TOKENS, "depth": DEPTH}
LEAST_SIZES: dict[Role, int] = {"main": 256, "depth": 1_900}
SHORTEST_CONVERSATION = 1_900  # 100 turns of a few words each
AGENT_TOKENS = 32_000  # the longest request of a real agent that is replayed
DEEP = "03_depth"
VISIBILITY = "05_cache_visibility"
ENERGY = "06_energy"
AGENTS = "08_real_agents"
TRACES = "09_real_traces"
MY_PROMPT = "12_my_prompt"  # it runs only with --prompt


@dataclass(frozen=True)
class Count:
    """A notebook's parameter that is a number of trials. Spare time goes to headlines, then sides, then sweeps."""

    parameter: str
    kind: Literal["headline", "side", "sweep"]
    most: int | None = None  # None: as many as --repeats
    least: int = 0  # with 0, the experiment is left out when time is short

    def target(self, manifest: Manifest) -> int:
        repeats = manifest.settings.repeats or REPEATS
        return min(repeats, self.most or repeats)


_HEADLINE = Count("repeats", "headline", least=1)
_COUNTS: dict[str, list[Count]] = {
    "00_setup": [],
    "01_speedup": [_HEADLINE, Count("sweep_repeats", "sweep", 3), Count("side_repeats", "side", 6)],
    "02_prefix_break": [_HEADLINE, Count("sweep_repeats", "sweep", 3), Count("side_repeats", "side", 6)],
    DEEP: [],
    "04_prefill_cost": [_HEADLINE, Count("sweep_repeats", "sweep", 1)],
    VISIBILITY: [Count("repeats", "side", 3, least=1), Count("sweep_repeats", "sweep", 1)],
    ENERGY: [Count("repeats", "sweep", 3), Count("side_repeats", "side", 3)],
    "07_break_causes": [Count("repeats", "side", 3)],
    AGENTS: [],
    TRACES: [],
    "10_resume": [Count("repeats", "side", 1)],
    "11_capacity": [Count("repeats", "side", 1), Count("side_repeats", "side", 3)],
    MY_PROMPT: [Count("repeats", "side", 3, least=1)],
}


def is_shipped(notebook: str) -> bool:
    return notebook in _COUNTS


def counts(notebook: str, manifest: Manifest) -> list[Count]:
    if notebook == ENERGY and not manifest.meter:  # its seconds are only an illustration
        return [Count("repeats", "sweep", 1), _COUNTS[ENERGY][1]]
    return _COUNTS.get(notebook, [])


def role_of(notebook: str) -> Role:
    """Return which model a notebook uses. Agents' conversations are long, so they go to the one for depth."""
    is_long = notebook.startswith((DEEP, "07_break_causes", AGENTS, TRACES))  # or a copy of one
    return "depth" if is_long else "main"


def size_parameters(notebook: str, sizes: Mapping[Role, int]) -> dict[str, Any]:
    """Return the notebook's sizes in tokens, given the longest prompt for each model. A user's notebook has none."""
    size, least = sizes[role_of(notebook)], LEAST_SIZES["main"]
    by_notebook: dict[str, dict[str, Any]] = {
        "01_speedup": {"tokens": size},
        "02_prefix_break": {
            "tokens": size,
            "sweep_tokens": max(least, size * 2 // 5),
            "side_tokens": max(least, size // 4),
        },
        DEEP: {"depth": size},
        "04_prefill_cost": {"tokens": max(SHORTEST_CONVERSATION, size * 3 // 5)},
        VISIBILITY: {"tokens": min(4_096, size)},
        ENERGY: {"tokens": size, "side_tokens": min(4_096, size)},
        "07_break_causes": {"tokens": max(SHORTEST_CONVERSATION, min(8_000, size // 4))},
        AGENTS: {"longest": min(AGENT_TOKENS, size)},
        "10_resume": {"tokens": max(SHORTEST_CONVERSATION, size)},
        "11_capacity": {"tokens": min(4_096, size)},
    }
    return by_notebook.get(notebook, {})
