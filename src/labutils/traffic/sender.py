"""Sends an agent's kind of request to a server, knowing beforehand how much of it the template keeps intact."""

from pathlib import Path

import msgspec

from labutils.clients.base import Rendered
from labutils.clients.usage import Json
from labutils.common import paths
from labutils.common.errors import LabError
from labutils.measure.trial import Trial
from labutils.runs.records import Sample, Tag
from labutils.traffic.audit.chat_template import Template, compare_prompts, rough_tokens
from labutils.traffic.own_prompt import most_tokens, read_prompt
from labutils.traffic.record.recordings import Recording
from labutils.traffic.record.request_formats import Prompt, PromptReader
from labutils.traffic.record.request_settings import Body

__all__ = ["Sender", "most_tokens", "read_prompt", "read_workload"]


def read_workload(file: str | Path) -> list[Prompt]:
    """Return the requests of a recording that got an answer, in their order, ready for `Sender.send`."""
    recording = Recording(paths.resolve(file))
    prompts = [prompt for _, exchange, prompt in recording if exchange.complete and (exchange.status or 200) < 400]
    if recording.damaged or len(prompts) < 2:
        raise LabError(
            "A workload is a whole recording of two requests or more. `labutils audit` says what is in yours."
        )
    return prompts


class Sender:
    """One conversation of a trial. Each sample is tagged with `broke`: whether the prompt before it was changed."""

    def __init__(self, trial: Trial) -> None:
        trial.get_ready(cold=True)
        self.template, self._trial, self._reader = Template(trial.connection), trial, PromptReader()
        self._last: tuple[Prompt, Rendered | None, int] | None = None

    def send(self, case: str, request: Json | Prompt, **tags: Tag) -> Sample:
        prompt = request if isinstance(request, Prompt) else self._read(request)
        rendered = self.template.render(prompt)
        reusable, broke = 0, False
        if self._last:
            old, old_rendered, old_tokens = self._last
            change = compare_prompts(old, prompt, old_rendered, rendered)
            reusable, broke = round(old_tokens * change.kept), change.breaks
        tags |= {"broke": broke, "rendered": rendered is not None}
        chat = self.template.chat(prompt)
        if self._trial.connection.server.kind == "ollama" and not self._trial.connection.pinned:
            chat |= prompt.ollama_settings
        sample = self._trial.send(case, chat, rough_tokens(prompt, rendered), reusable, **tags)
        self._last = prompt, rendered, sample.prompt_tokens
        return sample

    def _read(self, request: Json) -> Prompt:
        prompt = self._reader.read(msgspec.json.decode(msgspec.json.encode(request), type=Body))
        if prompt is None:
            raise LabError("A request needs at least one message.")
        return prompt
