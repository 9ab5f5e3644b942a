"""`labutils report`: builds the report of a saved run, or one that compares several."""

import argparse

from labutils.common import paths
from labutils.common.files import write_whole
from labutils.reporting.render import check_target, render
from labutils.reporting.study_report import study_report
from labutils.runs.saved_run import list_runs, load_run


def run(options: argparse.Namespace) -> int:
    if options.out:
        check_target(options.out)
    runs = [load_run(path) for path in options.runs or list_runs()[:1]]
    if len(runs) == 1:
        document = study_report(runs[0])
    else:
        from labutils.reporting.comparison import comparison_report  # it imports matplotlib, which is slow

        document = comparison_report(runs)
    name = "-vs-".join(saved.name for saved in runs)[:150]
    target = options.out or paths.reports() / f"{name}.pdf"
    write_whole(target, render(document, target))
    print(f"Report: {target}")
    return 0
