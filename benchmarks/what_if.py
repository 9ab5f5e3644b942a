"""What-if predictions against the same conversations really held on Ollama.

what_if.py [RUN]      a run measured on this machine (default: the reference run)
"""

import sys

from labutils import load_run, tables
from labutils.analysis import what_if
from labutils.measure.calibration import count_tokens
from labutils.measure.trial import Trial
from labutils.prompts import QUESTION
from labutils.servers.server import ServerOptions, open_server
from support import servers

# None of these is a conversation of the study.
CONVERSATIONS = {
    "builtin": [
        what_if.PRESETS["97% cached"],
        what_if.PlannedConversation(
            length=20_000, head=4_000, turn_tokens=600, first_break=8, break_every=9, position=0.3
        ),
    ],
    f"{servers.SMOLLM}-16k": [
        what_if.PlannedConversation(length=3_000, head=600, turn_tokens=150),
        what_if.PlannedConversation(length=2_600, head=900, turn_tokens=90, first_break=5, break_every=6, position=0.6),
    ],
}

run = load_run(sys.argv[1] if sys.argv[1:] else servers.ROOT / "data/reference")
with servers.ollama() as url, open_server(ServerOptions(url)) as server:
    servers.import_smollm_with_context(url, 16_384)
    for name in run.samples.model.unique():
        for conversation in CONVERSATIONS[name]:
            turns = what_if.predict(tables.waiting_model(run.samples, name), conversation)
            connection = server.connect(name).sized_for(conversation.length)
            trial = Trial(connection, count_tokens(connection, article=False))
            texts, waited = [trial.fresh_prompt(conversation.head), QUESTION], 0.0
            for turn in turns.itertuples():
                if turn.broken:
                    texts = trial.edit(texts, turn.cached_expected)
                if turn.turn > 1:
                    texts += trial.turn(turn.prompt_tokens - trial.size(texts))
                waited += trial.ask("real", *texts).reply.wait_s
            predicted = turns.predicted_s.sum()
            print(
                f"{name}, {len(turns)} turns to {conversation.length:,} tokens, {turns.broken.sum()} breaks: "
                f"predicted {predicted:.1f} s, measured {waited:.1f} s ({predicted / waited - 1:+.1%})"
            )
