"""Answers one request to /api/chat."""

import time

from support.mac.ollama import ApiError
from support.mac.ollama.timing import keep_alive_seconds, timestamp
from support.mac.ollama.tokens import tokenize

REPLY = tokenize("OK" + " and so on" * 133)  # every model says these 400 tokens, unless it is stopped sooner
REAL_S_PER_TOKEN = 0.0002  # so that a second request can arrive while a reply is still streaming


class Chat:
    def __init__(self, scheduler, manifest, body, log_entry):
        self._scheduler = scheduler
        self._state = scheduler.state
        self._manifest = manifest
        self._body = body
        self._log_entry = log_entry
        given = {name: value for name, value in (body.get("options") or {}).items() if value is not None}
        self._options = manifest.parameters | given
        self._arrived = self._state.clock.now()

        can_think = "thinking" in manifest.build.capabilities
        self._think = can_think if body.get("think") is None else body["think"]
        if self._think and not can_think:
            raise ApiError(400, f'"{body["model"]}" does not support thinking')

    def records(self):
        """Yield the lines of the reply. The slot stays taken until the caller has dealt with the last one."""
        scheduler, keep_alive = self._scheduler, self._body.get("keep_alive")
        if not self._body.get("messages") and keep_alive is not None and keep_alive_seconds(keep_alive) == 0:
            scheduler.unload(self._manifest)
            yield self._record(done=True, done_reason="unload")
            return

        with scheduler.slot:
            timeline, gpu_seconds = scheduler.timeline(), self._state.clock.gpu_seconds
            runner, load_s = scheduler.acquire(self._manifest, self._options)
            self._log_entry.update(runner=self._manifest.build.runner, context=runner.context, loaded=load_s > 0)
            try:
                load_s = timeline.spend(load_s + self._manifest.build.speed.scheduling)
                last = yield from self._answer(runner.engine, timeline, load_s)
            finally:
                runner.busy_s += self._state.clock.gpu_seconds - gpu_seconds
                scheduler.release(runner, keep_alive)
            yield last

    def _record(self, said=None, **fields):
        return {
            "model": self._body["model"],
            "created_at": timestamp(self._state.clock.now()),
            "message": {"role": "assistant", "content": "", **(said or {})},
            "done": False,
            **fields,
        }

    def _answer(self, engine, timeline, load_s):
        """Yield a record for each token, and return the last record."""
        body, template = self._body, self._manifest.template
        if not body.get("messages"):
            return self._record(done=True, done_reason="load")
        truncate = body.get("truncate") is not False and not template.is_jinja
        prompt = engine.render(template, body["messages"], body.get("tools"), self._think, truncate)
        if body.get("_debug_render_only"):
            return self._record(_debug_info={"rendered_template": prompt})

        tokens = engine.fit(tokenize(prompt), truncate)
        limit = self._options.get("num_predict") or 0
        reply = REPLY[:limit] if limit > 0 else REPLY
        cached, timed_s, untimed_s = engine.read(tokens, reply)
        self._scheduler.publish()
        swapping = self._state.swap_bytes() > 0
        self._log_entry.update(tokens=len(tokens), cached=cached, swapping=swapping)

        timeline.spend(untimed_s, swapping)
        prefill_s = timeline.spend(timed_s, swapping)
        kind = "thinking" if prompt.endswith("<think>\n") else "content"
        decode_s = yield from self._decode(reply, kind, timeline, swapping)
        last = self._record(
            done=True,
            done_reason="stop" if reply is REPLY else "length",
            total_duration=int((self._state.clock.now() - self._arrived) * 1e9),
            load_duration=int(load_s * 1e9),
            prompt_eval_count=len(tokens),
            prompt_eval_duration=int(prefill_s * 1e9),
            eval_count=len(reply),
            eval_duration=max(1000, int(decode_s * 1e9)),
        )
        if self._state.machine.counts:
            last["prompt_eval_cached_count"] = cached
        return last

    def _decode(self, reply, kind, timeline, swapping):
        """Yield the reply token by token, and return the seconds taken. The first token comes with the prefill."""
        clock, streamed = self._state.clock, self._body.get("stream") is not False
        readings, decode_s = clock.readings, 0
        yield self._record({kind: reply[0]})
        if streamed and len(reply) > 1:
            clock.wait_for_reading(readings)
        for token in reply[1:]:
            if streamed:
                time.sleep(REAL_S_PER_TOKEN)
            decode_s += timeline.spend(self._manifest.build.speed.per_output_token, swapping)
            yield self._record({kind: token})
        return decode_s


def joined(records):
    """Return the one record of a reply that is not streamed."""
    records = list(records)
    message = dict(records[-1]["message"])
    for kind in ["content", "thinking"]:
        if text := "".join(record["message"].get(kind, "") for record in records):
            message[kind] = text
    return records[-1] | {"message": message}
