"""Edit a prompt, send it, and see what the server read again."""

import html
import random
from functools import cache, partial
from typing import Any

import ipywidgets as widgets

from labutils import prompts
from labutils.explorer.panel import Panel, paragraphs
from labutils.explorer.widgets import LABELLED
from labutils.measure.live.messages import Answer, Failure, Progress, Question
from labutils.measure.live.sender import LiveSender, Message

sender = cache(LiveSender)  # one for the kernel, since every reload of the page makes a new panel


class LivePanel(Panel):
    def __init__(self) -> None:
        wide = {"layout": {"width": "320px"}, **LABELLED}
        self.host = widgets.Text(description="Server", placeholder="the running Ollama, or a private one", **wide)
        self.model = widgets.Text(description="Model", placeholder="qwen3:4b, or else builtin", **wide)
        self.send = widgets.Button(description="Send", button_style="primary", layout={"width": "90px"})
        self.cancel = widgets.Button(description="Cancel", disabled=True, layout={"width": "90px"})
        self.send.on_click(self._send)
        self.cancel.on_click(lambda _: sender().cancel())
        source = random.Random(0)
        example = "\n".join(f"Rule {number}: {prompts.filler(40, source)}" for number in range(1, 41))
        self.prompt = widgets.Textarea(f"Today is Monday.\n{example}", layout={"width": "98%", "height": "130px"})
        self.answer = widgets.HTML(paragraphs(["Send it, send it again, then change a word near the top or the end."]))
        super().__init__([self.host, self.model, self.send, self.cancel], [self.prompt, self.answer])

    def draw(self) -> None:
        """Do nothing, since this panel shows no saved run and sends nothing without a click."""

    def _send(self, _: Any) -> None:
        if self.send.disabled:
            return
        question = Question(self.host.value.strip(), self.model.value.strip(), self.prompt.value)
        if not question.text.strip():
            self.answer.value = paragraphs(["Type a prompt into the large box first."], "warning")
        elif not sender().send(question, partial(self._hear, question.text)):
            self.answer.value = paragraphs(["An earlier prompt is still under way. Wait, or press Cancel."], "warning")
            self.cancel.disabled = False

    def _hear(self, text: str, message: Message) -> None:
        if isinstance(message, Answer):
            self.answer.value = _coloured(text, message)
        else:
            self.answer.value = paragraphs([message.text], "warning" if isinstance(message, Failure) else "")
        is_under_way = isinstance(message, Progress)
        self.cancel.disabled = not is_under_way
        self.send.disabled = is_under_way


def _coloured(text: str, answer: Answer) -> str:
    kept, name = ("reused", "Reused") if answer.is_sure else ("unsure", "Unchanged, but perhaps read again")
    to_read = len(text) - answer.reused
    share = f"{answer.reused:,} of {len(text):,} characters ({answer.source})"
    key = (
        f'<p><span class="{kept}">{name}</span>: {share}. <span class="reread">Read</span>: the other {to_read:,}.</p>'
    )
    parts = (
        f'<span class="{kept}" style="flex:{answer.reused}"></span><span class="reread" style="flex:{to_read}"></span>'
    )
    start, rest = html.escape(text[: answer.reused]), html.escape(text[answer.reused :])
    return (
        paragraphs([" ".join(answer.lines)])
        + paragraphs(answer.warnings, "warning")
        + f'{key}<div class="lab-share">{parts}</div>'
        + f'<div class="lab-text"><span class="{kept}">{start}</span><span class="reread">{rest}</span></div>'
    )
