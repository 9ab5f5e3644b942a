"""Memory, the parameters of the plan, the stages of an open verdict, and the limit on paid tokens."""

import re
from types import SimpleNamespace

import nbformat
import numpy as np
import papermill
import pytest
from hypothesis import given
from hypothesis import strategies as st

from labutils.analysis import verdicts
from labutils.clients.allowance import Allowance
from labutils.common.errors import AllowanceSpent, LabError
from labutils.runs.conditions import GIB
from labutils.runs.records import Settings
from labutils.servers import memory
from labutils.servers.models import DEFAULT_MODELS
from labutils.stats import estimate
from labutils.study import notebooks, plan
from labutils.study.schedule import next_stage

QWEN = DEFAULT_MODELS["main"]


@given(st.integers(1, 40))
def test_the_longest_prompt_fits_the_budget_and_grows_with_it(budget_gib):
    room, larger = (memory.Room(64 * GIB, size * GIB) for size in (budget_gib, budget_gib + 1))
    limit, cause = memory.fit_prompt(QWEN, room, 130_000)
    assert room.needed(QWEN, memory.context_for(limit, QWEN), memory.STORED_COPIES) <= max(room.budget, 5.1 * GIB)
    assert (limit == 130_000) == (budget_gib >= 30) == (not cause)  # 18 for the cache, 8 stored, 2.3 of weights
    assert limit <= memory.fit_prompt(QWEN, larger, 130_000)[0]


def test_a_named_size_passes_warns_or_is_refused():
    room = memory.Room(16 * GIB, 8 * GIB)
    assert memory.check_named_size(QWEN, room, 10_000) is None
    assert "may run short" in memory.check_named_size(QWEN, room, 80_000)
    with pytest.raises(LabError, match=r"this machine has 16\.0 GiB"):
        memory.check_named_size(QWEN, room, 100_000)


def test_a_notebooks_defaults_are_the_uncut_plan():
    manifest = SimpleNamespace(settings=Settings(), meter="a meter")
    for name, file in notebooks.discover().items():
        planned = plan.size_parameters(name, plan.DEFAULT_SIZES)
        planned |= {count.parameter: count.target(manifest) for count in plan.counts(name, manifest)}
        code = "\n".join(cell.source for cell in nbformat.read(file, 4).cells)
        defaults = dict(re.findall(r'^(\w+) = run.parameter\("\1", \1, default=(\w+)\)', code, re.MULTILINE))
        in_first_cell = papermill.inspect_notebook(file)
        assert {key: int(defaults[key]) for key in planned} == planned
        assert {key: in_first_cell[key]["default"] for key in defaults} == dict.fromkeys(defaults, "None")


def stages_from(first):
    sizes = [first]
    while stage := next_stage(sizes[-1]):
        sizes.append(stage)
    return sizes


@pytest.mark.parametrize("first", range(6, 17))
def test_the_intervals_of_all_stages_together_hold_the_median_95_times_in_100(first):
    """So a verdict's interval does too, whichever stage the study stops at, and why."""
    sizes = stages_from(first)
    trials = np.random.default_rng(first).lognormal(size=(200_000, sizes[-1]))  # skewed, with a median of 1
    missed = np.zeros(len(trials), bool)
    for size in sizes:
        ranks, ordered = estimate(range(size)), np.sort(trials[:, :size])
        missed |= (ordered[:, int(ranks.low)] > 1) | (ordered[:, int(ranks.high)] < 1)
    assert len(sizes) > 1 and 0.005 < missed.mean() <= 0.05


def test_one_outlier_leaves_six_trials_open_and_twelve_settled():
    six, twelve = (verdicts.judge("head-break", estimate([0.3] + [1.0] * (n - 1))) for n in (6, 12))
    assert (six.verdict, six.undecided, twelve.verdict, twelve.undecided) == ("inconclusive", True, "reproduced", False)
    assert not verdicts.judge("head-break", estimate([0.6, 0.7] * 3)).undecided  # between two rules, for any number
    assert not verdicts.judge("head-break", estimate([0.3, 1.0] * 3), void="no hit").undecided


def test_doubtful_trials_can_confirm_a_claim_but_not_refute_it():
    found = [verdicts.judge("head-break", estimate([share]), doubt="busy").verdict for share in (1.0, 0.1)]
    assert found == ["reproduced", "inconclusive"]


@given(st.lists(st.tuples(st.integers(1, 400), st.floats(0.1, 1)), max_size=30))
def test_what_is_sent_never_passes_the_allowance(tmp_path_factory, requests):
    ledger = tmp_path_factory.mktemp("ledger") / "file"
    ledger.touch()
    allowance, sent = Allowance(1_000, str(ledger)), 0
    for size, density in requests:
        try:
            allowance.reserve(size)
        except AllowanceSpent:
            assert sent + size > 1_000
        else:
            sent += round(size * density)
            allowance.give_back(size - round(size * density))
    assert sent <= 1_000
