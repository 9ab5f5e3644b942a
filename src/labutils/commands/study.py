"""`labutils study`: runs the notebooks and writes the PDF."""

import argparse

from labutils.runs.records import Settings
from labutils.servers.server import ServerOptions
from labutils.study.runner import StudyRequest, run_study


def run(options: argparse.Namespace) -> int:
    if options.logs or options.traces:
        _check_data(options)
    request = StudyRequest(
        server=ServerOptions.parsed_from(options),
        settings=Settings(**{name: getattr(options, name) for name in Settings.__struct_fields__}),
        only=options.only.split(","),
        also=options.also,
        traces=options.traces,
        logs=options.logs,
    )
    return 0 if run_study(options.run, request) else 1


def _check_data(options: argparse.Namespace) -> None:
    """Read the user's data now, since its notebook runs last."""
    from labutils.traffic.logs import inputs, traces  # they import pandas, which a study does not wait for

    if options.traces:
        traces.read_traces(options.traces)
    if options.logs:
        found = inputs.read_real_use(options.logs)
        print(*found.sources, *found.notices, "", sep="\n")
