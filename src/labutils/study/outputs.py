"""What a study shows the user: its plan at the start, its report as results arrive, and its tables at the end."""

from pathlib import Path

from labutils.common import paths
from labutils.common.files import write_json, write_whole
from labutils.common.progress import format_duration
from labutils.reporting.claim_rows import claim_row
from labutils.reporting.render import render
from labutils.reporting.study_report import study_report
from labutils.reporting.table_text import csv_bytes
from labutils.runs.description import model_notices, run_facts
from labutils.runs.records import Manifest
from labutils.runs.samples import format_parameters
from labutils.runs.saved_run import SavedRun, read_run
from labutils.study.schedule import Schedule


def print_plan(folder: Path, report: Path, manifest: Manifest, schedule: Schedule, seconds_left: float) -> None:
    reached = schedule.estimate(seconds_left)
    print()
    for name, value in run_facts(manifest).items():
        print(f"{name}: {value}")
    for notice in model_notices(manifest):
        print(f"\nNOTE: {notice}")
    print(f"\nPlan: about {format_duration(schedule.seconds(seconds_left))}, saved in {paths.shown(folder)}")
    for name, parameters in reached.items():
        seconds = manifest.plan[name].seconds
        takes = "not estimated" if seconds is None else format_duration(seconds)
        print(f"  {name:<20}{takes:>9}  {format_parameters(parameters)}")
    print(
        f"Every notebook has a result after about {format_duration(schedule.first_pass_seconds())}, and the rest "
        f"adds repeats. {paths.shown(report)} is rewritten as results arrive, so you can stop with Ctrl-C.",
        *manifest.cuts,
        sep="\n",
        flush=True,
    )


def write_report(folder: Path, report: Path) -> SavedRun:
    """Write claims.json and the PDF of the run as it stands, and return that run."""
    run = read_run(folder)
    write_json(folder / "claims.json", list(run.outcomes.values()))
    pdf = render(study_report(run), report)
    for target in {folder / "report.pdf", report}:
        write_whole(target, pdf)
    return run


def write_results(folder: Path, report: Path, with_headlines: bool = True) -> None:
    """Write the report and the tables of samples, and print the headlines."""
    run = write_report(folder, report)
    for name, table in {"samples": run.requests, "trials": run.trials, "left_out": run.left_out}.items():
        write_whole(folder / "tables" / f"{name}.csv", csv_bytes(table))
    print()
    for row in map(claim_row, run.headlines if with_headlines else []):
        print("{id:<14}{verdict:<16}published {published}; here {measured}".format(**row))
    print(*run.progress_notices, *run.warnings, f"Report: {paths.shown(report)}", sep="\n")
