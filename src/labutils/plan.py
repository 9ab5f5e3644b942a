"""How much each notebook measures, so that the study fits the minutes given."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from typing import Any

from labutils.calibration import expected_seconds
from labutils.errors import LabError
from labutils.schema import Calibration, Role, Step

MINUTES = 45.0
TOKENS = 13_220
DEPTH = 130_000  # its last three turns lie past 128,000, and it fits a context of 131,072
REPEATS = 6
MIN_TOKENS = 256
MIN_DEPTH = 1_900
MIN_CONVERSATION = 1_900  # 100 turns of a few words each
NOTEBOOK_START_S = 3.0
REPORT_S = 2.0
VISIBILITY = "05_cache_visibility"
AGENTS = "08_real_agents"
TRACES = "09_real_traces"
LISTED_ENDPOINT_TOKENS = 16_000  # the most that it sends to each endpoint of --also
AGENT_TOKENS = 32_000  # the longest request of a real agent that is replayed
ENERGY_WINDOW_S = 10
_CUT_NAMES = {
    "sweep_repeats": "repeats of sweeps",
    "side_repeats": "repeats of side experiments",
    "repeats": "repeats of the headlines",
    "tokens": "prompt tokens",
    "depth": "depth in tokens",
}

Requests = list[tuple[int, int]]  # (cached tokens, all tokens)


@dataclass(frozen=True)
class Scale:
    tokens: int = TOKENS
    depth: int = DEPTH
    repeats: int = REPEATS
    side_repeats: int = REPEATS
    sweep_repeats: int = 3
    metered: bool = False  # there is an energy meter, whose windows take time of their own
    recorded: bool = False  # there are recordings of real agents to replay


@dataclass
class Work:
    """A notebook's parameters, and the requests that it will send with them."""

    parameters: dict[str, Any] = field(default_factory=dict)
    groups: list[tuple[int, int, Requests]] = field(default_factory=list)  # repeats, cold starts, requests
    fixed_s: float = 0.0


def _growing(tokens: int, turns: int, reread: float) -> Requests:
    """A conversation whose head is a third of it, and which reads `reread` times its length again."""
    sizes = [round(tokens / 3 + 2 * tokens / 3 * turn / (turns - 1)) for turn in range(turns)]
    back = round(reread * tokens / (turns - 1))
    return list(zip([0, *(size - back for size in sizes)], sizes, strict=False))


def _speedup(scale: Scale) -> Work:
    n = scale.tokens
    lengths = sorted({max(64, n >> halvings) for halvings in range(7)})
    sweep = [request for length in lengths for request in [(0, length), (length, length)]]
    return Work(
        {
            "tokens": n,
            "repeats": scale.repeats,
            "sweep_repeats": scale.sweep_repeats,
            "side_repeats": scale.side_repeats,
        },
        [
            (scale.repeats, 1, [(0, n), (n, n)]),
            (scale.sweep_repeats, 3, sweep),
            (scale.side_repeats, 2, [(0, MIN_TOKENS)] * 2),
        ],
    )


def _prefix_break(scale: Scale) -> Work:
    n, edited, stamped = (
        scale.tokens,
        max(MIN_TOKENS, scale.tokens * 2 // 5),
        max(MIN_TOKENS, scale.tokens // 4),
    )
    edits = [(round(edited * share), edited) for share in (0, 1, 0.9, 0.75, 0.5, 0.25, 0.1, 0)]
    return Work(
        _speedup(scale).parameters | {"sweep_tokens": edited, "side_tokens": stamped},
        [
            (scale.repeats, 1, [(0, n), (n, n), (n - 16, n), (0, n), (n, n)]),
            (scale.sweep_repeats, 1, edits),
            (scale.side_repeats, 3, [(0, stamped)] * 7 + [(stamped - 24, stamped)] * 4),
        ],
    )


def _depth(scale: Scale) -> Work:
    n = scale.depth
    sizes = [n * half_step // 32 for half_step in range(33)]
    breaks = [(0, n // 16), (0, n // 4), (0, n)]
    return Work({"depth": n}, [(1, 1, [*pairwise(sizes), *breaks])])


def _prefill_cost(scale: Scale) -> Work:
    n = max(MIN_CONVERSATION, scale.tokens * 3 // 5)
    arms = [
        *_growing(n, 50, 0),
        *_growing(n, 50, 5 / 3),
        *_growing(n, 50, 0),
        (0, n * 3 // 4),
        (0, n * 11 // 12),
    ]
    rates = (0.016, 0.03, 0.055, 0.08, 0.111)
    sweep = [request for rate in rates for request in _growing(n, 100, rate / 0.015 - 1)]
    sweep_repeats = int(scale.sweep_repeats > 1)  # the costliest sweep: run once, and cut first
    return Work(
        {"tokens": n, "repeats": scale.repeats, "sweep_repeats": sweep_repeats},
        [(scale.repeats, 3, arms), (sweep_repeats, 5, sweep)],
    )


def _visibility(scale: Scale) -> Work:
    n = min(4096, scale.tokens)
    repeats = max(1, min(3, scale.side_repeats))
    signals = [(0, n), (n, n), (n, n + 128)] * 2  # Ollama is asked through both of its APIs
    edits = [(0, n), *((n * place // 18, n) for place in range(18))]
    sweep_repeats = min(1, scale.sweep_repeats)
    return Work(
        {"tokens": n, "repeats": repeats, "sweep_repeats": sweep_repeats},
        [(1, 2, [(0, 400)] * 2), (repeats, 2, signals), (sweep_repeats, 1, edits)],
    )


def _energy(scale: Scale) -> Work:
    n, beside = scale.tokens, min(4096, scale.tokens)
    repeats = min(3 if scale.metered else 1, scale.sweep_repeats)
    sides = min(3, scale.side_repeats)
    output = [(n, n)] * ((64 + 256) * 2 // 8)  # a generated token costs about an eighth of a hit, or more
    return Work(
        {"tokens": n, "repeats": repeats, "side_tokens": beside, "side_repeats": sides},
        [(repeats, 3, [(0, n), (n, n)] * 3 + output), (sides, 2, [(0, beside)] * 2 + output)],
        fixed_s=repeats * 7 * ENERGY_WINDOW_S * scale.metered,
    )


def _break_causes(scale: Scale) -> Work:
    n, repeats = max(MIN_CONVERSATION, min(8_000, scale.depth // 4)), min(3, scale.side_repeats)
    late = n + 1_000  # with tool calls and schemas

    def ways(size: int) -> Requests:
        kept = [size - 3 * n // 40, size * 3 // 5, n // 4, n // 5, n // 6, n // 8, n // 10, 0, 0, 0]
        return [(0, size), *((cached, size) for cached in kept), *[(size - 30, size)] * 11, (0, size // 3)]

    events = [(0, late), (0, n // 4), *[(0, late)] * 3]
    return Work({"tokens": n, "repeats": repeats}, [(repeats, 4, [*ways(n * 2 // 5 + 400), *ways(late), *events])])


def _real_agents(scale: Scale) -> Work:
    replays = min(4, 2 * scale.sweep_repeats)
    size = min(AGENT_TOKENS, scale.depth)
    groups = [(replays, 1, [(0, size // 2), (size // 8, size // 2)])] if scale.recorded else []
    return Work({"replays": replays, "longest": size}, groups)


WORK: dict[str, Callable[[Scale], Work]] = {
    "00_setup": lambda scale: Work(),
    "01_speedup": _speedup,
    "02_prefix_break": _prefix_break,
    "03_depth": _depth,
    "04_prefill_cost": _prefill_cost,
    VISIBILITY: _visibility,
    "06_energy": _energy,
    "07_break_causes": _break_causes,
    AGENTS: _real_agents,
    TRACES: lambda scale: Work(),
}


def role_of(notebook: str) -> Role:
    """Agents' conversations are long, so they go to the model that was picked for its long context."""
    return "depth" if notebook in ("03_depth", "07_break_causes", AGENTS, TRACES) else "main"


def tokens_sent(notebooks: Sequence[str], scale: Scale) -> int:
    """Prompt tokens, cached or not, of the notebooks that we know."""
    groups = [group for name in notebooks if name in WORK for group in WORK[name](scale).groups]
    return sum(repeats * (sum(total for _, total in requests) + 128 * colds) for repeats, colds, requests in groups)


def _step(name: str, scale: Scale, calibration: Calibration, reloads: bool) -> Step:
    if name not in WORK:
        return Step()
    work = WORK[name](scale)
    probe = 3 * expected_seconds(calibration, 0, calibration.probe_tokens)
    seconds = NOTEBOOK_START_S + work.fixed_s + (calibration.load_s + probe) * bool(work.groups)
    for repeats, colds, requests in work.groups:
        trial = expected_seconds(calibration, *zip(*requests, strict=True))
        trial += expected_seconds(calibration, 0, 64) + colds * calibration.load_s * reloads
        seconds += repeats * trial + probe * bool(repeats)
    return Step(parameters=work.parameters, seconds=round(seconds, 1), tokens=tokens_sent([name], scale))


def _smaller(scale: Scale) -> Iterator[Scale]:
    """Sweeps and side experiments go first, then repeats."""
    for sweeps, sides in [(3, 6), (1, 3), (1, 1), (0, 1), (0, 0)]:
        scale = replace(scale, sweep_repeats=min(sweeps, scale.repeats), side_repeats=min(sides, scale.repeats))
        yield scale
    for repeats in range(scale.repeats - 1, 0, -1):
        yield replace(scale, repeats=repeats)


def make_plan(
    notebooks: Sequence[str],
    wanted: Scale,
    calibrations: Mapping[Role, Calibration],
    budget_s: float,
    reloads: bool = False,
) -> tuple[dict[str, Step], list[str]]:
    """The largest plan within the budget, and what was cut for it. `reloads`: cold starts unload the model."""

    def steps(scale: Scale) -> dict[str, Step]:
        return {name: _step(name, scale, calibrations[role_of(name)], reloads) for name in notebooks}

    @cache
    def seconds(scale: Scale) -> float:
        return sum(step.seconds or 0 for step in steps(scale).values())

    def fits(scale: Scale) -> bool:
        return seconds(scale) + REPORT_S <= budget_s

    full, *_, leanest = ladder = list(_smaller(wanted))
    scale = next(filter(fits, ladder), leanest)
    while not fits(scale):  # the headline sizes go last, whichever costs more first
        shallower = replace(scale, depth=max(min(MIN_DEPTH, scale.depth), scale.depth * 19 // 20))
        shorter = replace(scale, tokens=max(min(MIN_TOKENS, scale.tokens), scale.tokens * 19 // 20))
        options = [option for option in (shallower, shorter) if seconds(option) < seconds(scale)]
        if not options:
            break
        scale = min(options, key=seconds)
    if (least := seconds(scale) + REPORT_S) > budget_s + 30:
        raise LabError(
            f"Even the smallest study needs more time on this server. Give --minutes {int(least / 60) + 2} "
            "or more, or pick notebooks with --only."
        )
    planned = steps(scale)
    cuts = [
        f"{what} from {getattr(full, name):,} to {getattr(scale, name):,}"
        for name, what in _CUT_NAMES.items()
        if steps(replace(scale, **{name: getattr(full, name)})) != planned
    ]
    return planned, [f"Cut to fit --minutes: {'; '.join(cuts)}."] if cuts else []
