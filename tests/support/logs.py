"""Generated usage logs whose breaks are planted, so that the truth is known."""

import numpy as np
import pandas as pd

BREAK_RATES = {"deepseek-harness": 0.01, "OpenCode": 0.03, "Pi": 0.03}  # with no change of tools or effort
CHANGE_RATE = 0.02  # of tools, and again of effort
BREAKS_AFTER_CHANGE = 0.8


def planted(conversations, turns=50, seed=0, block=64):
    """A log in time order, and for each row whether it is a planted break."""
    random, shape = np.random.default_rng(seed), (conversations, turns)
    client = np.array(list(BREAK_RATES))[np.arange(conversations) % len(BREAK_RATES)]
    prompt = random.integers(20_000, 150_000, (conversations, 1)) + random.integers(50, 900, shape).cumsum(axis=1)
    tools, effort = random.random((2, *shape)) < CHANGE_RATE
    # Breaks cluster in some conversations, which an interval that resampled requests would miss.
    rate = np.array([BREAK_RATES[name] for name in client]) * random.choice([0, 0, 3], conversations)
    broke = random.random(shape) < np.where(tools | effort, BREAKS_AFTER_CHANGE, rate[:, None])
    kept = np.roll(prompt, 1, axis=1) * np.where(broke, random.uniform(0, 0.7, shape), 1)
    kept[:, 0], broke[:, 0] = 0, False
    cached = (kept // block * block).astype(int)
    seconds = random.integers(0, 30 * 86_400, (conversations, 1)) + random.integers(2, 90, shape).cumsum(axis=1)
    log = pd.DataFrame(
        {
            "conversation": np.repeat([f"c{number}" for number in range(conversations)], turns),
            "time": pd.Timestamp("2026-09-20") + pd.to_timedelta(seconds.ravel(), unit="s"),
            "prompt_tokens": prompt.ravel(),
            "cached_tokens": cached.ravel(),
            "client": np.repeat(client, turns),
            "account": np.repeat([f"secret-customer-{number % 7}" for number in range(conversations)], turns),
            "model": "some-model",
            "tool_count": 10 + tools.cumsum(axis=1).ravel(),
            "effort": np.where(effort.cumsum(axis=1).ravel() % 2, "high", "low"),
            "ttft_s": (0.2 + (prompt - cached).ravel() / 9_000).round(3),
            "joules": (300 + (prompt - cached).ravel() / 150).round(1),
            "broke": broke.ravel(),
        }
    ).sort_values("time", kind="stable", ignore_index=True)
    return log, log.pop("broke")
