"""Failures that a user can act on. Each message names the cause and the next step."""


class LabError(Exception):
    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return [str(self)]


class ServerGone(LabError):
    """The server does not answer, so nothing more can be measured."""


class DiskFull(LabError):
    def __str__(self) -> str:
        return "The disk is full. Free some space and run the command again; finished work is kept."


class Refused(LabError):
    """The server answered a request with an error."""


class Overflow(Refused):
    """The server refused a prompt as longer than its context."""


class Truncated(LabError):
    """The server read less than was sent, so no timing from it can be trusted."""


class Spoiled(LabError):
    """This attempt at a trial is void, but one that starts cold again may succeed."""


class Busy(Spoiled):
    """The server asks us to come back later, and may say after how many seconds."""

    def __init__(self, message: str, wait_s: float | None) -> None:
        super().__init__(message)
        self.wait_s = wait_s


class OtherClient(LabError):
    """Another program used the server during this attempt."""

    @classmethod
    def seen(cls, sign: str) -> "OtherClient":
        return cls(
            f"Another program is using the server ({sign}), and its requests take the cache and time from ours. "
            "Pause your agent or chat program, then run the command again."
        )


class Swapping(LabError):
    """The machine swapped during a trial whose size we chose."""


class AllowanceSpent(LabError):
    """A request would pass the token limit that the user agreed to."""
