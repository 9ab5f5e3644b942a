"""Holds the connection behind "Try it live". It runs as a process of its own, which `sender.py` starts."""

import re
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack

import msgspec

from labutils import prompts
from labutils.clients.base import Activity
from labutils.common.errors import Busy, LabError, OtherClient, Overflow, ServerGone, Truncated
from labutils.measure.calibration import calibrate
from labutils.measure.live.messages import Answer, Failure, Progress, Question
from labutils.measure.live.reuse import Circumstances, explain
from labutils.measure.trial import Trial
from labutils.runs.description import endpoint_name
from labutils.servers import memory
from labutils.servers.server import ServerOptions, open_server

LONGEST = 8_000

TOO_LONG = f"The prompt is too long: this panel takes {LONGEST:,} tokens, or what the model has room for. Shorten it."
_CHECK_THE_BOXES = "Check the Server and Model boxes, and press Send again."
_OF_THE_COMMAND_LINE = re.compile(r"--[a-z]|\bcommand\b|`make ")


class Session:
    """One model on one server, and what has been sent to it."""

    def __init__(self, question: Question, stack: ExitStack, say: Callable[[str], None]) -> None:
        self.target = question.host, question.model
        say("Finding or starting the server ...")
        # The same settings as a notebook's, so that the two share one private Ollama.
        server = stack.enter_context(open_server(ServerOptions(question.host or None), saves_memory=True, shared=True))
        connection = self._connection = server.connect(question.model or None)
        if connection.paid:
            raise LabError("This server may charge for tokens, so the explorer sends it nothing.")
        self._longest, _ = memory.fit_prompt(connection.model, connection.room, LONGEST)
        connection.context = memory.context_for(self._longest, connection.model)
        connection.redoing_helps = False  # the browser is always busy, and the user is waiting
        say(f"Loading {connection.model.in_words}, and timing a few short prompts ...")
        self._calibration = calibrate(connection, enough_s=1)
        self._trial = Trial(connection, self._calibration)
        self._nonce = prompts.nonce()  # so that the first prompt is a cold read
        self._sent: list[str] = []
        self._activity: Activity | None = None  # as our last prompt left it

    def send(self, text: str) -> Answer | Failure:
        connection, trial = self._connection, self._trial
        texts = [f"{self._nonce} {text}", prompts.QUESTION]
        if trial.size(texts) > self._longest:
            return Failure(TOO_LONG)
        before = connection.client.activity()
        sample = trial.ask("live", *texts)
        if sample.prompt_tokens >= connection.context - 1:  # the user's text had more tokens than we expected
            raise Overflow
        trial.watch.find_server()
        is_calm = trial.watch.wait_for_calm(0)  # a hit is too short to tell, so we look just after it
        unloaded = bool(self._sent) and before is not None and not before.marks
        seen = Circumstances(
            earlier=self._sent,
            unloaded=unloaded,
            other_client=before != self._activity,
            stepped=connection.model.stepped,
            busy=connection.local and not is_calm,
        )
        answer = explain(text, sample, self._calibration, seen)
        self._sent.append(text)
        self._activity = connection.client.activity()
        answer.lines[0] = f"{self._name()}. {answer.lines[0]}"
        return answer

    def _name(self) -> str:
        model = self._connection.model
        name = endpoint_name(self._connection.server, model)
        return f"{name} (a tiny untrained model, as {model.instead_of} is not installed)" if model.instead_of else name


def in_the_panels_words(error: LabError) -> str:
    """Return the error's cause, with a next step that the panel has a control for."""
    if isinstance(error, Overflow):
        return TOO_LONG
    if isinstance(error, Truncated):
        return "The server silently cut the prompt. Shorten it, or start the server with a larger context."
    if isinstance(error, OtherClient | Busy):
        return "Another program is using the server. Pause it, and press Send again."
    sentences = re.split(r"(?<=\.) (?=[A-Z])", str(error))
    if isinstance(error, ServerGone):
        return f"{sentences[0]} Start it, or correct the Server box. With that box empty, we find or start an Ollama."
    return " ".join([*(each for each in sentences if not _OF_THE_COMMAND_LINE.search(each)), _CHECK_THE_BOXES])


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that we remove our model, and leave the server
    replies, sys.stdout = sys.stdout.buffer, sys.stderr  # what is printed for a console must not pass for a reply

    def reply(message: Progress | Answer | Failure) -> None:
        replies.write(msgspec.json.encode(message) + b"\n")
        replies.flush()

    session = None
    with ExitStack() as stack:
        for line in sys.stdin.buffer:
            question = msgspec.json.decode(line, type=Question)
            try:
                if session is None or session.target != (question.host, question.model):
                    session = None
                    stack.close()
                    session = Session(question, stack, lambda text: reply(Progress(text)))
                reply(Progress("Waiting for the server ..."))
                reply(session.send(question.text))
            except LabError as error:
                reply(Failure(in_the_panels_words(error)))
                session = None  # what the server holds is unknown now, so the next prompt starts cold
                stack.close()


if __name__ == "__main__":
    main()
