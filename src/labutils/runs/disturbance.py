"""What disturbed a trial, which attempt at it counts, and the warnings that follow."""

from collections import Counter
from collections.abc import Iterable, Mapping

from labutils.runs.conditions import SWAP_LIMIT_BYTES
from labutils.runs.records import Manifest, TrialRecord
from labutils.stats import STAGES

BUSY = "other programs were busy"
SWAPPING = "the machine was swapping"
ASLEEP = "the machine slept"
ON_BATTERY = "the machine was on battery"
OTHER_CLIENT = "another program used the server"
DRIFT_LIMIT = 1.3
JITTER_S = 0.05  # a smaller change can be the scheduler's alone
_WHAT_TO_DO = {
    BUSY: "Close them",
    SWAPPING: "Close other programs or pick a smaller model",
    ASLEEP: "Keep the lid open",
    ON_BATTERY: "Plug it in",
    OTHER_CLIENT: "Pause it",
}


def _is_local(trial: TrialRecord, manifest: Manifest) -> bool:
    return manifest.location != "remote" and not manifest.endpoints[trial.role].model.cloud


def causes(trial: TrialRecord, manifest: Manifest) -> list[str]:
    conditions = trial.conditions
    found = {ASLEEP: conditions.asleep_s > 0, OTHER_CLIENT: conditions.other_client}
    if _is_local(trial, manifest):
        found |= {
            BUSY: conditions.busy(manifest.machine.cores),
            SWAPPING: conditions.swap_growth_bytes > SWAP_LIMIT_BYTES,
            ON_BATTERY: conditions.on_battery and not manifest.machine.power.startswith("battery"),
        }
    return [cause for cause, happened in found.items() if happened]


def trial_key(attempt_key: str) -> str:
    return attempt_key.partition(".")[0]


def best_attempts(attempts: Mapping[str, TrialRecord], manifest: Manifest) -> dict[str, TrialRecord]:
    """Return, for each trial, its first undisturbed attempt, or else its least disturbed whole one.

    The choice never looks at a measured time, so it cannot favour a result.
    """

    def how_disturbed(attempt: TrialRecord) -> tuple[int, float]:
        found = causes(attempt, manifest)
        return len(found), attempt.conditions.peak_other_cores if found else 0.0

    whole = [attempt for attempt in attempts.values() if not attempt.stopped and attempt.role in manifest.endpoints]
    best: dict[str, TrialRecord] = {}
    for attempt in sorted(whole, key=how_disturbed):
        best.setdefault(trial_key(attempt.key), attempt)
    return best


def without_disturbed(trials: list[TrialRecord], manifest: Manifest) -> list[TrialRecord]:
    """Return the trials of one experiment that count. Disturbed ones do only if there is no other."""
    calm = [trial for trial in trials if not causes(trial, manifest)]
    if len(trials) in STAGES and len(calm) < len(trials):
        calm = calm[: len(trials) // 2]  # back to the stage before: the intervals hold only at fixed stages
    return calm or trials


def disturbed_warnings(trials: list[TrialRecord], manifest: Manifest) -> list[str]:
    counts = Counter(cause for trial in trials for cause in causes(trial, manifest))
    return [
        f"Disturbed: {cause} during {count} of {len(trials)} trials. {_WHAT_TO_DO[cause]}, and continue the run "
        "with --minutes to measure those again."
        for cause, count in counts.items()
    ]


def warnings(trials: list[TrialRecord], manifest: Manifest) -> list[str]:
    """Return a warning for each thing that disturbed the trials that count, or that could not be watched."""
    lines = disturbed_warnings(trials, manifest)
    unwatched = {what for trial in trials if _is_local(trial, manifest) for what in trial.conditions.unwatched}
    if unwatched:
        lines.append(f"Not checked: the system would not tell us about {' or '.join(sorted(unwatched))}.")
    return lines


def left_out_notice(attempts: Iterable[TrialRecord], manifest: Manifest) -> list[str]:
    counts = Counter(causes(attempt, manifest)[0] for attempt in attempts)
    if not counts:
        return []
    reasons = ", and ".join(
        f"{count} {'trial' if count == 1 else 'trials'} because {cause}" for cause, count in counts.items()
    )
    return [f"We left out {reasons}. Such trials are saved, and count towards no result."]


def drift_warnings(probes: Iterable[TrialRecord]) -> list[str]:
    """Return a warning if the same read got slower or faster in the course of the run."""
    times: dict[tuple[str, int], list[float]] = {}
    for probe in probes:
        reads = [sample.reply.seconds for sample in probe.samples if not sample.warmup]
        times.setdefault((probe.role, probe.parameters["tokens"]), []).append(min(reads))
    changed = [seconds for seconds in times.values() if max(seconds) - min(seconds) > JITTER_S]
    worst = max((max(seconds) / min(seconds) for seconds in changed), default=1.0)
    if worst <= DRIFT_LIMIT:
        return []
    return [
        f"Drift: one fixed read took up to {worst:.1f}× as long at some moments as at others, so small "
        "differences in time are unsure. For a steadier run, let the machine cool and close programs that "
        "use its processor or GPU."
    ]
