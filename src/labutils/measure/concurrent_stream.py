"""Another user's reply, streaming while a trial sends its own request."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from labutils import prompts
from labutils.measure.trial import Trial
from labutils.runs.records import Sample


def ask_beside_a_stream(trial: Trial, case: str, *texts: str, stream_tokens: int = 300) -> Sample:
    """Send a conversation while another reply streams.

    The sample is tagged with that stream's `stream_s_per_token`, and with whether the two `overlapped`.
    """
    arrivals: list[float] = []
    begun = threading.Event()

    def arrived() -> None:
        arrivals.append(time.perf_counter())
        begun.set()

    with trial.connection.unwatched(), ThreadPoolExecutor(1) as pool:
        stream = pool.submit(trial.connection.chat, [prompts.nonce(), prompts.LONG_QUESTION], stream_tokens, arrived)
        stream.add_done_callback(lambda _: begun.set())
        begun.wait()
        sample = trial.ask(case, *texts)
        answered = time.perf_counter()
        stream.result()
    # With one slot the request only queues, and is answered after the stream's last token.
    sample.tags["overlapped"] = sum(arrival > answered for arrival in arrivals) > 1
    sample.tags["stream_s_per_token"] = (arrivals[-1] - arrivals[0]) / (len(arrivals) - 1) if arrivals[1:] else None
    return sample
