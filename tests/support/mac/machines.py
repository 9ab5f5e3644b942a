"""The Macs that a test can ask for."""

from dataclasses import dataclass, field

GB = 10**9
GIB = 2**30


@dataclass(frozen=True)
class Bursts:
    """Other work that takes `cores` for the last `seconds` of every `period`, so the machine starts quiet."""

    cores: float
    seconds: float
    period: float
    slowdown: float = 1.5  # of requests, while a burst lasts

    def seconds_on(self, uptime):
        periods, into_period = divmod(uptime, self.period)
        return periods * self.seconds + max(0, into_period - (self.period - self.seconds))

    def stretch(self, uptime, work):
        """Return how long `work` seconds of a request take when they begin at `uptime`."""
        into_period, taken = uptime % self.period, 0
        quiet = self.period - self.seconds
        while True:
            for end, slowdown in [(quiet, 1), (self.period, self.slowdown)]:
                room = max(0, end - into_period)
                if work * slowdown <= room:
                    return taken + work * slowdown
                work -= room / slowdown
                taken += room
                into_period += room
            into_period = 0


@dataclass(frozen=True)
class Machine:
    """Sizes are in bytes."""

    chip: str
    cores: int
    slowness: float  # the time that a request takes, as a multiple of a base M5's
    memory: int
    gpu_memory: int  # the share that Metal may use
    available: int  # free and inactive pages, with no model loaded
    floor: int  # what the system and other programs keep, however hard they are compressed
    ollama: str = "running"  # or "installed", or "absent"
    models: tuple = ()  # names from ollama/catalogue.py
    settings: dict = field(default_factory=dict)  # the environment of the Ollama that is already running
    version: str = "0.40.16"
    counts: bool = True  # False leaves the cached count out of replies, as 0.33.2 does
    flaky_psutil: bool = False
    bursts: Bursts | None = None
    on_battery: bool = False
    seed: int = 0

    def __post_init__(self):
        assert self.ollama in ("running", "installed", "absent"), self.ollama


M1_8GB = Machine(
    chip="M1",
    cores=8,
    slowness=3,
    memory=8 * GIB,
    gpu_memory=int(5.33 * GIB),
    available=int(2.5 * GB),
    floor=3 * GIB,
    ollama="absent",
)
M5_16GB = Machine(
    chip="M5",
    cores=10,
    slowness=1,
    memory=16 * GIB,
    gpu_memory=int(11.84 * GIB),
    available=int(5.5 * GB),
    floor=int(4.5 * GIB),
    models=("qwen3:4b", "llama3.2:1b"),
)
M5_64GB = Machine(
    chip="M5",
    cores=10,
    slowness=1,
    memory=64 * GIB,
    gpu_memory=48 * GIB,
    available=36 * GB,
    floor=6 * GIB,
    models=("qwen3.5:9b",),
)
