"""`labutils report`: builds the PDF of a saved run, or one that compares several."""

import argparse

from labutils.common import paths
from labutils.common.files import write_whole
from labutils.reporting.pdf import check_target
from labutils.reporting.study_report import study_pdf
from labutils.runs.saved_run import load_run


def run(options: argparse.Namespace) -> int:
    if options.out:
        check_target(options.out)
    runs = [load_run(path) for path in options.runs or [None]]
    if len(runs) == 1:
        pdf = study_pdf(runs[0])
    else:
        from labutils.reporting.comparison import comparison_pdf  # it imports matplotlib, which is slow

        pdf = comparison_pdf(runs)
    name = "-vs-".join(saved.name for saved in runs)[:150]
    target = options.out or paths.reports() / f"{name}.pdf"
    write_whole(target, pdf)
    print(f"Report: {target}")
    return 0
