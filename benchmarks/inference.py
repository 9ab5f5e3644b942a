"""Cached counts inferred from time, against llama-server's true ones, which the inference never sees."""

import random
from statistics import median

from labutils.analysis.cost_model import CostModel
from labutils.measure.calibration import count_tokens
from labutils.measure.trial import Trial
from labutils.prompts import QUESTION
from labutils.servers.server import ServerOptions, open_connection
from support import servers

TOKENS, FITTED, TESTED = 1_500, 10, 100

with servers.ollama() as url:
    gguf = servers.import_smollm(url)
with servers.llama_server(gguf, "-c", "4096", "-np", "1") as url, open_connection(ServerOptions(url)) as unsized:
    connection = unsized.sized_for(TOKENS)
    trial = Trial(connection, count_tokens(connection, article=False))
    texts = [trial.fresh_prompt(TOKENS), QUESTION]

    def edited(share):
        texts[:] = trial.edit(texts, round(share * TOKENS))
        return trial.ask("edited", *texts)

    # As in 05_cache_visibility, the edits to fit on are spread among those that are tested.
    fitted, tested, source = [trial.ask("cold", *texts)], [], random.Random(2)
    for place in source.sample(range(FITTED), FITTED):
        fitted.append(edited((place + source.random()) / FITTED))
        tested += [edited(source.random()) for _ in range(TESTED // FITTED)]
    cost = CostModel.fit_typical(
        *zip(*((s.cached_expected, s.prompt_tokens, s.reply.prefill_s) for s in fitted), strict=True)
    )
    held, errors, widths = 0, [], []
    for sample in tested:
        guess, low, high = cost.infer_cached(sample.prompt_tokens, sample.reply.prefill_s)
        held += low <= sample.cached_reported <= high
        errors.append(abs(guess - sample.cached_reported) / sample.prompt_tokens)
        widths.append((high - low) / sample.prompt_tokens)
print(f"The interval held the truth in {held} of {TESTED} edits of a {TOKENS:,}-token prompt.")
print(f"Median error {median(errors):.1%} of the prompt; median width {median(widths):.1%}.")
slow = sum(0 < (sample.prompt_tokens - sample.cached_reported) % 512 < 64 for sample in tested)
print(f"{slow} edits ended in a batch of under 64 tokens, which this engine reads on a slow path.")
