"""What a run folder holds. docs/formats.md describes it; a change of meaning needs a new FORMAT."""

from typing import Any, Literal

from msgspec import Struct, field

from labutils.analysis.cost_model import CostModel
from labutils.analysis.verdicts import Outcome
from labutils.prompts import Sizer
from labutils.runs.conditions import Conditions, Machine
from labutils.runs.server_facts import ModelInfo, Reply, ServerInfo

FORMAT = 2

Role = str  # "main", "depth", or the label of an endpoint that 05_cache_visibility looks at
Location = Literal["private", "local", "remote"]
Tag = str | int | float | bool | None


class Settings(Struct, kw_only=True):
    """The options that shape a study. None leaves the choice to it."""

    model: str | None = None
    depth_model: str | None = None
    minutes: float | None = None
    tokens: int | None = None
    depth: int | None = None
    repeats: int | None = None


class Calibration(Struct, kw_only=True):
    sizer: Sizer
    counts_new_only: bool  # Ollama 0.30.0, and up to 0.1.48: the prompt count leaves out what was cached
    reports_cached: bool
    has_timer: bool  # the server times its own prefill, and leaves nothing out
    cost: CostModel | None = None  # of whole requests, on the caller's clock
    load_s: float = 0.0
    output_s: float = 0.0  # about what one token of output takes
    probe_tokens: int = 0
    replies: list[Reply] = field(default_factory=list)

    def seconds(self, reply: Reply) -> float:
        """Return the server's prefill time or, with no timer to go by, the caller's wait."""
        return reply.seconds if self.has_timer else reply.wait_s

    def time_shows_hits(self, cold_s: float) -> bool:
        """Return whether a hit would show in the time. With no timer, reading must be most of a cold request's wait."""
        return self.has_timer or cold_s >= 3 * min(reply.wait_s for reply in self.replies[:3])


class EndpointRecord(Struct, kw_only=True):
    """One model on one API of one server, as the run found it."""

    server: ServerInfo
    flag: bool | None = None  # whether the user says that the server was started with its cache-report flag
    model: ModelInfo
    calibration: Calibration


class PlanEntry(Struct, kw_only=True):
    """One notebook's share of the plan."""

    parameters: dict[str, Any] = field(default_factory=dict)  # of its first pass, or of the last one that finished
    seconds: float | None = None  # estimated for all its passes; None if its dry run failed


class Manifest(Struct, kw_only=True):
    format: int = FORMAT
    labutils: str
    created: str
    settings: Settings
    machine: Machine
    server: ServerInfo
    location: Location
    server_tag: str = ""  # tells two remote servers apart without naming either
    server_settings: dict[str, str] = field(default_factory=dict)  # those that we gave a private server
    shown_settings: dict[str, str] = field(default_factory=dict)  # by its API, and by its process's flags or variables
    saw_all_settings: bool = False  # we could read its process, so any setting that is missing has its default
    meter: str | None = None  # the energy meter that can see the server
    endpoints: dict[Role, EndpointRecord] = field(default_factory=dict, name="subjects")
    plan: dict[str, PlanEntry] = field(default_factory=dict)
    sizes: dict[Role, int] = field(default_factory=dict)  # the longest prompt for each model, in tokens
    cuts: list[str] = field(default_factory=list)  # sizes that were lowered, and why
    remarks: list[str] = field(default_factory=list)  # what else a reader must know, for page one
    shortfall: str = ""  # the repeats that there was no time for
    failed_passes: dict[str, str] = field(default_factory=dict)  # by notebook, where earlier findings stand
    provisional: bool = False  # the study is still running, or was stopped

    @property
    def all_settings(self) -> dict[str, str]:
        return self.shown_settings | self.server_settings

    @property
    def models(self) -> dict[Role, ModelInfo]:
        """The study's own models, without the endpoints that only 05_cache_visibility looks at."""
        return {role: self.endpoints[role].model for role in ("main", "depth") if role in self.endpoints}


class Sample(Struct, kw_only=True, omit_defaults=True):
    case: str
    reply: Reply
    prompt_tokens: int
    cached_expected: int
    cached_reported: int | None = None
    prompt_source: Literal["reported", "expected"] = "reported"
    warmup: bool = False
    left_out: bool = False  # other programs disturbed it, and it was sent again
    other_cpu_s: float = 0.0  # their processor time meanwhile, which can be off by a tick either way
    tags: dict[str, Tag] = field(default_factory=dict)


class TrialRecord(Struct, kw_only=True):
    """One attempt at a trial. A second attempt has the first one's key with `.2` added, and so on."""

    key: str
    notebook: str
    experiment: str
    role: Role
    context: int
    repeat: int
    parameters: dict[str, Any]
    started: str
    duration_s: float
    conditions: Conditions
    samples: list[Sample]
    stopped: bool = False  # by swapping or another client; it never counts
    failure: str = ""  # in tuning: why the server with these settings could not do the work


class ReportItem(Struct, kw_only=True, omit_defaults=True):
    """A piece of the report: a paragraph, or a figure or table with its caption."""

    kind: Literal["text", "prose", "disagreement", "advice", "command", "figure", "table"]  # only prose is Markdown
    text: str
    rows: list[list[str]] = field(default_factory=list)


class Group(Struct, kw_only=True):
    """The finished trials of one call to `measure`."""

    experiment: str
    source: str  # a digest of the trial function and of all that it names
    code: str = ""  # the same without the numbers among those, which are in `constants`
    constants: dict[str, bool | int | float] = field(default_factory=dict)
    keys: list[str] = field(default_factory=list)


class Findings(Struct, kw_only=True):
    """What one notebook left behind."""

    notebook: str = ""  # tells this file from a copy of it under another name
    title: str
    state: Literal["unfinished", "finished", "failed", "by_hand"]
    error: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)  # the notebook's, which a replay takes
    groups: dict[str, Group] = field(default_factory=dict)  # the trials that these findings rest on
    earlier_groups: dict[str, Group] = field(default_factory=dict)  # measured before, with other parameters
    items: dict[str, ReportItem] = field(default_factory=dict, name="blocks")
    claims: dict[str, Outcome] = field(default_factory=dict)

    @property
    def reportable(self) -> bool:
        return self.state in ("finished", "by_hand")

    @property
    def trial_keys(self) -> list[str]:
        return [key for group in self.groups.values() for key in group.keys]
