"""Edit a prompt, send it, and see what the server read again."""

import atexit
import html
import random
from contextlib import ExitStack
from os.path import commonprefix
from typing import Any

import ipywidgets as widgets
import msgspec

from labutils import prompts
from labutils.common.errors import LabError
from labutils.explorer.panel import LABELLED, Panel, paragraphs
from labutils.measure.calibration import calibrate
from labutils.measure.trial import Trial
from labutils.plots import style
from labutils.runs.description import endpoint_name
from labutils.runs.records import Calibration, Sample
from labutils.servers import memory
from labutils.servers.server import ServerOptions, open_connection
from labutils.stats import format_quantity

LONGEST = 8_000
BROWSER_NOISE = 0.25  # the browser and JupyterLab share the machine with the server
AGREEMENT = 0.1  # of the prompt; characters map onto tokens only roughly


class LivePanel(Panel):
    def __init__(self) -> None:
        self.host = widgets.Text(description="Server", placeholder="the running Ollama, or a private one", **LABELLED)
        self.model = widgets.Text(description="Model", placeholder="qwen3:4b, or else builtin", **LABELLED)
        self.send = widgets.Button(description="Send", button_style="primary")
        self.send.on_click(self._clicked)
        source = random.Random(0)
        example = "\n".join(f"Rule {number}: {prompts.filler(40, source)}" for number in range(1, 41))
        self.prompt = widgets.Textarea(f"Today is Monday.\n{example}", layout={"width": "98%", "height": "130px"})
        self.answer = widgets.HTML(paragraphs(["Send it, send it again, then change a word near the top or the end."]))
        self._stack = ExitStack()
        atexit.register(self._stack.close)
        self._connected: tuple[str, str] | None = None
        super().__init__([self.host, self.model, self.send], [self.prompt, self.answer])

    def draw(self) -> None:
        """Do nothing, since this panel shows no saved run and sends nothing without a click."""

    def close(self) -> None:
        self._stack.close()
        self._connected = None

    def _connect(self) -> None:
        self.close()
        self.answer.value = paragraphs(["Connecting and calibrating ..."])
        options = ServerOptions(self.host.value.strip() or None, self.model.value.strip() or None)
        connection = self._stack.enter_context(open_connection(options))
        if connection.paid:
            raise LabError("This endpoint may charge for tokens. Use `labutils check`, which asks first.")
        longest, _ = memory.fit_prompt(connection.model, connection.room, LONGEST)
        connection.context = memory.context_for(longest, connection.model)
        connection.redoing_helps = False  # the browser is always busy, and the user is waiting
        self._calibration = calibrate(connection, enough_s=1)
        self._trial = Trial(connection, self._calibration)
        self._nonce, self._previous = prompts.nonce(), ""  # so that the first send is cold
        self._about = endpoint_name(connection.server, connection.model)
        self._connected = (self.host.value, self.model.value)

    def _clicked(self, _: Any) -> None:
        self.send.disabled = True
        try:
            if self._connected != (self.host.value, self.model.value):
                self._connect()
            self.answer.value = paragraphs(["Sending ..."])
            text = self.prompt.value
            sample = self._trial.ask("live", f"{self._nonce} {text}", prompts.QUESTION)
            self.answer.value = paragraphs([self._about]) + coloured_prompt(
                text, self._previous, sample, self._calibration
            )
            self._previous = text
        except LabError as error:
            self.close()
            self.answer.value = paragraphs([str(error)], style.RED)
        finally:
            self.send.disabled = False


def coloured_prompt(text: str, previous: str, sample: Sample, calibration: Calibration) -> str:
    """Return the reply's numbers, and the prompt coloured by what was reused.

    The colours follow the edit, unless the server's own count disagrees. One timing is too noisy to overrule it.
    """
    reply, tokens = sample.reply, sample.prompt_tokens
    if sample.cached_reported is not None:
        reused = low = high = sample.cached_reported
        count = f"{reused:,} reused (reported by the server)"
    else:
        assert calibration.cost
        cost = msgspec.structs.replace(calibration.cost, error=max(calibration.cost.error, BROWSER_NOISE))
        reused, low, high = cost.infer_cached(tokens, reply.total_s)
        count = f"{low:,} to {high:,} reused (inferred from the time)"
    boundary = len(commonprefix([previous, text]))
    unchanged = tokens * boundary / max(1, len(text))
    if (low, high) == (0, tokens):
        count, basis = "whether any were reused cannot be told", "Colours are expected from your edit."
    elif low - AGREEMENT * tokens <= unchanged <= high + AGREEMENT * tokens:
        basis = "Colours are expected from your edit, and that count agrees."
    elif sample.cached_reported is None:
        basis = "Colours are expected from your edit. The time does not confirm them, so send it again."
    else:
        boundary = round(len(text) * reused / tokens)
        basis = "Your edit would predict otherwise, so the colours follow that count, roughly."
    timer = (
        f"Prefill took {format_quantity(reply.prefill_s, 's')}. " if calibration.has_timer and reply.prefill_s else ""
    )
    kept = '<span class="reused" style="background:#cfe6f5;color:black">{}</span>'
    read = '<span class="reread" style="background:#fbd9b5;color:black;text-decoration:underline">{}</span>'
    return (
        paragraphs([f"{timer}You waited {format_quantity(reply.wait_s, 's')}. {tokens:,} tokens, {count}. {basis}"])
        + f"{kept.format('reused')} {read.format('read again')}"
        + '<div style="white-space:pre-wrap;line-height:1.4;max-height:260px;overflow:auto">'
        + f"{kept.format(html.escape(text[:boundary]))}{read.format(html.escape(text[boundary:]))}</div>"
    )
