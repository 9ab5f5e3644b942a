"""Runs a study's notebooks, pass by pass, and keeps its report up to date meanwhile."""

import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from labutils.common.errors import AllowanceSpent, DiskFull, LabError, OtherClient, ServerGone, Swapping, Truncated
from labutils.common.files import write_json
from labutils.common.privacy import scrub
from labutils.common.progress import format_duration, status_line
from labutils.measure.notebook.context import InStudy
from labutils.runs import findings_files, run_folder
from labutils.runs.records import Findings, Manifest, Role
from labutils.runs.samples import format_parameters
from labutils.servers.connection import Connection
from labutils.servers.server import Server
from labutils.study import plan
from labutils.study.forecast import Parameters
from labutils.study.kernel import Kernel
from labutils.study.schedule import Schedule

REPORT_EVERY_S = 15
_FATAL = (Truncated, ServerGone, OtherClient, AllowanceSpent)  # the next notebook would fare no better


@dataclass
class Passes:
    folder: Path
    manifest: Manifest
    schedule: Schedule
    server: Server
    connections: dict[Role, Connection]
    kernel: Kernel
    files: Mapping[str, Path]
    own_data: Mapping[str, Parameters]  # by notebook, the parameters that the run folder does not keep
    deadline: float
    write_report: Callable[[], object]
    failures: list[LabError] = field(default_factory=list)

    def run(self) -> list[LabError]:
        """Return the failures. One that would fail the other notebooks too stops them."""
        others_unfinished = self.manifest.provisional and bool(self.manifest.plan.keys() - set(self.schedule.notebooks))
        self._save(provisional=True)
        reported_at = time.time()
        while upcoming := self.schedule.next_pass(self.deadline - time.time()):
            name, parameters = upcoming
            # Only between notebooks, so that it disturbs no trial, and always before the longest wait.
            if time.time() - reported_at > REPORT_EVERY_S or (name == plan.DEEP and self._has_findings()):
                self.write_report()
                reported_at = time.time()
            started = time.time()
            try:
                self._run_notebook(name, parameters)
            except DiskFull as error:
                return [*self.failures, error]
            except LabError as error:
                self._handle(name, error)
                if isinstance(error, _FATAL):
                    self._save(provisional=True)
                    return self.failures
            else:
                self.schedule.finished(name, parameters)
                self.manifest.failed_passes.pop(name, None)
                given = f" ({format_parameters(parameters)})" if parameters else ""
                print(f"{name} finished in {format_duration(time.time() - started)}{given}.", flush=True)
            self._save(provisional=True)
        self.manifest.shortfall = self.schedule.shortfall()
        self._save(provisional=others_unfinished)
        return self.failures

    def _has_findings(self) -> bool:
        return any(map(self.schedule.has_findings, self.schedule.notebooks))

    def _has_earlier_findings(self, name: str) -> bool:
        """Return whether the notebook has findings to keep, from a study or from being run by hand."""
        findings = findings_files.read_one(self.folder, name)
        return findings is not None and findings.reportable

    def _save(self, provisional: bool) -> None:
        # A notebook may have added an endpoint.
        if run_folder.is_run(self.folder):
            self.manifest.endpoints |= run_folder.read_manifest(self.folder).endpoints
        self.manifest.provisional = provisional
        write_json(self.folder / run_folder.MANIFEST, self.manifest)

    def _handle(self, name: str, error: LabError) -> None:
        if isinstance(error, Swapping) and self._give_way_to_swapping(name):
            return
        self.failures.append(error)
        self.schedule.drop(name)
        print(f"{name} failed.", flush=True)
        if self._has_earlier_findings(name):
            self.manifest.failed_passes[name] = self._scrub(str(error))
        else:
            findings_files.write(self.folder, _ended(self.folder, name, self._scrub(str(error))), {})

    def _give_way_to_swapping(self, name: str) -> bool:
        if self.schedule.has_findings(name):  # trials of two sizes cannot be pooled
            self.schedule.drop(name)
            notice = f"The machine swapped during further trials of {name}, so they were stopped and left out."
        elif change := self.schedule.step_down(name):
            notice = (
                f"The machine swapped in {name}, so the size was lowered from {change[0]:,} to {change[1]:,} tokens."
            )
        else:
            return False
        for connection in self.connections.values():
            if connection.room:
                connection.unload()
        self.manifest.cuts.append(notice)
        print(notice, flush=True)
        return True

    def _run_notebook(self, name: str, parameters: Parameters) -> None:
        """Run one pass of a notebook. If it has findings, it writes to a draft, so that stopping costs none of them."""
        now = time.time()
        all_due = now + self.schedule.seconds(self.deadline - now)
        spare_s = self.deadline - now - self.schedule.first_pass_seconds()
        self.server.keep_only(plan.role_of(name))
        findings_files.remove_draft(self.folder)
        with tempfile.NamedTemporaryFile() as activity:

            def status() -> str:
                request_due, _, doing = Path(activity.name).read_text().partition(" ")
                left_s = max(all_due, float(request_due or 0)) - time.time()
                left = f"about {format_duration(left_s)} left" if left_s > 0 else "longer than planned"
                return f"[{left}] {name}: {doing or 'starting'}"

            study_pass = InStudy(
                notebook=name,
                file=str(self.files[name].absolute()),
                connections=self.connections,
                spare_until=min(self.deadline, now + spare_s + (self.manifest.plan[name].seconds or 0)),
                run_dir=str(self.folder.absolute()),
                activity_file=activity.name,
                drafts=self._has_earlier_findings(name),
            )
            given = {"run_dir": study_pass.run_dir, **parameters, **self.own_data.get(name, {})}
            try:
                with status_line(status, in_place=sys.stdout.isatty()):
                    self.kernel.execute(self.files[name], given, study_pass, self._scrub)
            except LabError:
                findings_files.keep_failed_notebook(self.folder)
                raise
            else:
                findings_files.publish_draft(self.folder, _ended(study_pass.out, name))
            finally:
                findings_files.remove_draft(self.folder)

    def _scrub(self, text: str) -> str:
        return scrub(text, *(connection.address.hostname for connection in self.connections.values()))


def _ended(folder: Path, name: str, error: str = "") -> Findings:
    """Return the findings that a pass has left in `folder`, marked as finished or failed."""
    findings = findings_files.read_one(folder, name) or Findings(notebook=name, title=name, state="failed")
    return msgspec.structs.replace(findings, state="failed" if error else "finished", error=error)
