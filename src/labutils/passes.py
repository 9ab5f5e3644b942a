"""Runs a study's notebooks, pass by pass, and keeps its report up to date meanwhile."""

import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from labutils import plan, store
from labutils.errors import AllowanceSpent, DiskFull, LabError, OtherClient, ServerGone, Swapping, Truncated
from labutils.forecast import Parameters
from labutils.kernel import Kernel
from labutils.links import Handover, Link
from labutils.privacy import scrub
from labutils.progress import duration, ticking
from labutils.schedule import Schedule, describe
from labutils.schema import Findings, Manifest, Role
from labutils.session import Session

REPORT_EVERY_S = 15
_FATAL = (Truncated, ServerGone, OtherClient, AllowanceSpent)  # the next notebook would fare no better


@dataclass
class Passes:
    folder: Path
    manifest: Manifest
    schedule: Schedule
    session: Session
    links: dict[Role, Link]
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
                given = f" ({describe(parameters)})" if parameters else ""
                print(f"{name} finished in {duration(time.time() - started)}{given}.", flush=True)
            self._save(provisional=True)
        self.manifest.shortfall = self.schedule.shortfall()
        self._save(provisional=others_unfinished)
        return self.failures

    def _has_findings(self) -> bool:
        return any(map(self.schedule.has_findings, self.schedule.notebooks))

    def _save(self, provisional: bool) -> None:
        # A notebook may have added an endpoint.
        if (self.folder / store.MANIFEST).exists():
            self.manifest.subjects |= store.read_manifest(self.folder).subjects
        self.manifest.provisional = provisional
        store.write_json(self.folder / store.MANIFEST, self.manifest)

    def _handle(self, name: str, error: LabError) -> None:
        if isinstance(error, Swapping) and self._give_way_to_swapping(name):
            return
        self.failures.append(error)
        self.schedule.drop(name)
        print(f"{name} failed.", flush=True)
        if self.schedule.has_findings(name):
            self.manifest.failed_passes[name] = self._scrub(str(error))
        else:
            _mark(self.folder, name, self._scrub(str(error)))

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
        for link in self.links.values():
            if link.room:
                link.rig(1).unload()
        self.manifest.cuts.append(notice)
        print(notice, flush=True)
        return True

    def _run_notebook(self, name: str, parameters: Parameters) -> None:
        """A notebook that has findings writes to a draft, so that a pass that stops part-way costs none of them."""
        is_draft = self.schedule.has_findings(name)
        out = store.new_draft(self.folder) if is_draft else self.folder
        now = time.time()
        all_due = now + self.schedule.seconds(self.deadline - now)
        spare_s = self.deadline - now - self.schedule.first_pass_seconds()
        self.session.keep_only(plan.role_of(name))
        with tempfile.NamedTemporaryFile() as activity:

            def line() -> str:
                request_due, _, doing = Path(activity.name).read_text().partition(" ")
                left_s = max(all_due, float(request_due or 0)) - time.time()
                left = f"about {duration(left_s)} left" if left_s > 0 else "longer than planned"
                return f"[{left}] {name}: {doing or 'starting'}"

            spare_until = min(self.deadline, now + spare_s + (self.manifest.plan[name].seconds or 0))
            handover = Handover(self.links, name, activity.name, is_draft, spare_until)
            given = {"run_dir": str(self.folder.absolute()), **parameters, **self.own_data.get(name, {})}
            try:
                with ticking(line, in_place=sys.stdout.isatty()):
                    self.kernel.execute(self.files[name], given, handover, out / "notebooks", self._scrub)
            except LabError:
                if is_draft:
                    store.publish_draft(self.folder, name, with_findings=False)  # it holds the traceback
                raise
            else:
                _mark(out, name)
                if is_draft:
                    store.publish_draft(self.folder, name)
            finally:
                store.remove_draft(self.folder)

    def _scrub(self, text: str) -> str:
        return scrub(text, *(link.endpoint.hostname for link in self.links.values()))


def _mark(folder: Path, name: str, error: str = "") -> None:
    findings = store.read_findings(folder).get(name)
    if not isinstance(findings, Findings):
        findings = Findings(title=name, state="failed")
    findings.state, findings.error = "failed" if error else "finished", error
    store.write_findings(folder, name, findings)
