"""Statistics, verdicts, prompts and the cost model."""

import random

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from labutils import prompts
from labutils.analysis import verdicts, what_if
from labutils.analysis.cost_model import CostModel
from labutils.common.privacy import scrub
from labutils.stats import STAGES, contrast, estimate, format_quantity

SIZER = prompts.Sizer(smallest=30, per_message=5, per_word=1, per_character=0.6)
COST = CostModel(a=0.04, b=2e-3, c=3e-8, d=1e-6, longest=13_220)  # about the article's machine


@given(st.integers(1, 200))
def test_the_interval_is_the_narrowest_that_covers_95_percent(n):
    result = estimate(range(n))

    def coverage(outside):
        return 1 - 2 * scipy.stats.binom.cdf(outside, n, 0.5)

    assert result.low + result.high == n - 1
    if n < 6:
        assert (result.low, result.spread) == (0, "range" if n > 1 else "single value")
    elif n in STAGES:
        assert coverage(result.low + 1) >= 0.95 > coverage(result.low + 2)
    else:
        assert coverage(result.low) >= 0.95 > coverage(result.low + 1)


@given(st.integers(6, 14), st.integers(6, 14), st.integers(0, 99))
def test_a_contrast_ends_where_the_rank_test_starts_to_reject(m, n, seed):
    first, second = (np.random.default_rng([seed, size, which]).normal(size=size) for which, size in enumerate((m, n)))
    result = contrast(first, second, as_ratio=False)
    for shift, inside in [(result.low + 1e-9, True), (result.low - 1e-9, False), (result.high + 1e-9, False)]:
        assert (scipy.stats.mannwhitneyu(first - shift, second, method="exact").pvalue > 0.05) == inside


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [
        (761.4, "×", "761×"),
        (13220, "", "13,220"),
        (0.0420, "s", "0.0420 s"),
        (0.982, "%", "98.2%"),
        (99.96, "", "100"),
        (0, "%", "0%"),
        (-1.234, "", "-1.23"),
    ],
)
def test_numbers_are_written_plainly(value, unit, text):
    assert format_quantity(value, unit) == text


@pytest.mark.parametrize(
    ("claim", "values", "context", "verdict"),
    [
        ("speedup", [381, 900], {}, "reproduced"),
        ("speedup", [380, 900], {}, "same_effect"),
        ("speedup", [800], {"builtin": True}, "same_effect"),
        ("speedup", [800], {"tokens": 3000}, "same_effect"),
        ("speedup", [9, 900], {}, "inconclusive"),
        ("speedup", [2], {}, "inconclusive"),
        ("speedup", [0.9, 1.9], {"tokens": 3000}, "not_reproduced"),
        ("head-break", [0.85, 1.1], {"builtin": True}, "reproduced"),
        ("head-break", [1.0], {"void": "no hit"}, "inconclusive"),
        ("head-break", [0.49], {}, "not_reproduced"),
        ("tail-edit", [0.05], {}, "reproduced"),
        ("tail-edit", [0.01, 0.25], {}, "same_effect"),
        ("tail-edit", [0.5], {}, "inconclusive"),
        ("prefill-2.7x", [2.2, 3.3], {}, "reproduced"),
        ("prefill-2.7x", [2.7, 3.4], {}, "same_effect"),
        ("prefill-2.7x", [1.1], {}, "not_reproduced"),
        ("depth-128k", [600], {"tokens": 130_000}, "same_effect"),
        ("depth-128k", [9], {"tokens": 130_000}, "not_reproduced"),
        ("depth-128k", [9], {"tokens": 4000}, "inconclusive"),
        ("energy-2x", [2], {"tokens": 50_000}, "same_effect"),
        ("duration-only-signal", [1], {"superseded": True}, "outdated"),
        ("duration-only-signal", [1], {}, "not_reproduced"),
    ],
)
def test_verdicts_follow_the_rules(claim, values, context, verdict):
    assert verdicts.judge(claim, estimate(values), **context).verdict == verdict


@given(st.lists(st.integers(5, 400), min_size=2, max_size=8), st.floats(0.05, 0.95))
def test_an_edit_keeps_the_size_and_breaks_the_prefix_where_asked(lengths, share):
    texts = [prompts.filler(words, random.Random(words)) for words in lengths]
    at = round(share * SIZER.size(texts))
    edited = SIZER.edit(texts, at)
    assert edited != texts and SIZER.size(edited) == SIZER.size(texts)
    assert abs(SIZER.shared(texts, edited) - at) <= SIZER.smallest
    assert SIZER.shared(texts, [*texts, "a", "b"]) == SIZER.size(texts)
    assert SIZER.shared(texts, [f"X{texts[0]}", *texts[1:]]) == 0


@given(st.integers(500, 20_000), st.floats(0.05, 0.95))
def test_so_it_does_in_the_articles_sentence_which_has_no_spaces(characters, share):
    texts = [f"{prompts.nonce()} {(prompts.ARTICLE_SENTENCE * characters)[:characters]}", prompts.QUESTION]
    at = round(SIZER.smallest + share * characters * SIZER.per_character)
    edited = SIZER.edit(texts, at)
    assert sum(old != new for old, new in zip(texts[0], edited[0], strict=True)) == 1
    assert abs(SIZER.shared(texts, edited) - at) <= 2
    assert SIZER.shared(texts, SIZER.edit(texts, 0)) == 0


@given(st.integers(0, 99))
def test_the_cost_model_is_recovered_and_its_inverse_holds_the_truth(seed):
    rng = np.random.default_rng(seed)
    total = rng.integers(2000, 30_000, 60)
    cached = (total * rng.random(60)).astype(int)
    fitted = CostModel.fit(cached, total, COST.seconds(cached, total) * rng.normal(1, 0.01, 60))
    assert fitted.seconds(0, 25_000) == pytest.approx(COST.seconds(0, 25_000), rel=0.03)
    _, low, high = fitted.infer_cached(20_000, COST.seconds(15_000, 20_000))
    assert 14_000 < low <= 15_000 <= high < 16_000


@given(st.sets(st.integers(1, 9), max_size=2))
def test_stray_slow_requests_do_not_widen_an_inference(strays):
    cached = np.linspace(0, 1499, 11).astype(int)
    seconds = COST.seconds(cached, 1500) + [2.0 * (index in strays) for index in range(11)]
    _, low, high = CostModel.fit_typical(cached, 1500, seconds).infer_cached(1500, COST.seconds(700, 1500))
    assert 600 < low <= 700 <= high < 800


def test_a_flat_time_gives_no_count():
    assert CostModel.fit([0, 500, 999], 1000, [1.0, 1.02, 0.99]).infer_cached(1000, 1.0)[1:] == (0, 1000)


def test_a_time_past_any_miss_gives_no_count():
    assert COST.infer_cached(1000, 2 * COST.seconds(0, 1000))[1:] == (0, 1000)


def test_the_presets_are_the_articles_cases():
    turns = {name: what_if.predict(COST, scenario) for name, scenario in what_if.PRESETS.items()}
    for name, rate in [("97% cached", 0.97), ("92% cached", 0.92)]:
        assert turns[name].cached_expected.sum() / turns[name].prompt_tokens.sum() == pytest.approx(rate, abs=5e-4)
    early, late = (turns[f"Break at turn {turn}"] for turn in (2, 200))
    assert list(early.turn[early.broken]) == [2] and list(late.turn[late.broken]) == [200]
    assert late.predicted_s.iloc[-1] == pytest.approx(COST.seconds(0, 82_690))
    assert list(late.extrapolated) == list(late.prompt_tokens > 13_220)


def test_outside_text_loses_paths_names_and_addresses(monkeypatch):
    monkeypatch.setenv("LOGNAME", "alice")
    said = "alice/tuned at http://box.lan:11434. Could not open /Users/bob/My Models/x.gguf on box.lan"
    assert scrub(said, "box.lan") == "[name]/tuned at [address]. Could not open .../x.gguf on [name]"
    assert scrub("hf.co/unsloth/Qwen3-4B:Q4_K_M") == "hf.co/unsloth/Qwen3-4B:Q4_K_M"
