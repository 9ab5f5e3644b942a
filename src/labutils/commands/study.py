"""`labutils study`: runs the notebooks and writes the PDF."""

import argparse

from labutils.runs.records import Settings
from labutils.servers.server import ServerOptions
from labutils.study.runner import StudyRequest, run_study


def run(options: argparse.Namespace) -> int:
    request = StudyRequest(
        server=ServerOptions.parsed_from(options),
        settings=Settings(**{name: getattr(options, name) for name in Settings.__struct_fields__}),
        only=options.only.split(","),
        also=options.also,
        traces=options.traces,
        logs=options.logs,
    )
    return 0 if run_study(options.run, request) else 1
