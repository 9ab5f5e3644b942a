"""What-if predictions against the same conversations really held on Ollama.

what_if.py [RUN]      a run measured on this machine (default: the reference run)
"""

import sys

from labutils import load_run, whatif
from labutils.calibration import count_tokens
from labutils.links import Link
from labutils.prompts import QUESTION
from labutils.session import Access, open_session
from labutils.trial import Trial
from support import servers

# None of these is a conversation of the study.
SCENARIOS = {
    "builtin": [
        whatif.PRESETS["97% cached"],
        whatif.Scenario(length=20_000, head=4_000, turn_tokens=600, first_break=8, break_every=9, position=0.3),
    ],
    servers.SMOLLM: [
        whatif.Scenario(length=3_000, head=600, turn_tokens=150),
        whatif.Scenario(length=2_600, head=900, turn_tokens=90, first_break=5, break_every=6, position=0.6),
    ],
}

run = load_run(sys.argv[1] if sys.argv[1:] else servers.ROOT / "data/reference")
with servers.ollama() as url, open_session(Access(url)) as session:
    servers.import_smollm(url)
    for name in run.samples.model.unique():
        link = Link.to(session, "main", session.choose("main", name))
        for scenario in SCENARIOS[name]:
            turns = whatif.predict(whatif.fit_waiting(run.samples, name), scenario)
            rig = link.rig(scenario.length)
            trial = Trial(rig, count_tokens(rig, article=False))
            texts, waited = [trial.fresh_prompt(scenario.head), QUESTION], 0.0
            for turn in turns.itertuples():
                if turn.broken:
                    texts = trial.edit(texts, turn.cached_expected)
                if turn.turn > 1:
                    texts += trial.turn(turn.prompt_tokens - trial.size(texts))
                waited += trial.ask("real", *texts).reply.wait_s
            predicted = turns.predicted_s.sum()
            print(
                f"{name}, {len(turns)} turns to {scenario.length:,} tokens, {turns.broken.sum()} breaks: "
                f"predicted {predicted:.1f} s, measured {waited:.1f} s ({predicted / waited - 1:+.1%})"
            )
