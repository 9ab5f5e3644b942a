#import "common.typ": *
#let run = json("content.json")
#show: paper.with("Prompt caching, measured again")

Two articles measured what an LLM server saves by caching a prompt, and what it costs to lose that cache. This
report repeats their measurements, with Prompt Cache Lab #run.version, and sets the results side by side.

#text(size: 9.5pt, grid(
  columns: (auto, 1fr),
  column-gutter: 10pt,
  row-gutter: 5pt,
  ..run.facts.pairs().map(((name, value)) => (strong(name), value)).flatten(),
))

#notices(run.notices)
#problems(run.problems)

#let claim-table(rows) = table(
  columns: (1.25fr, 0.75fr, 1.9fr, auto),
  table.header[Claim][Published][Measured here][Verdict],
  ..rows
    .map(row => (
      [#row.statement \ #aside(row.id + if "article" in row [, article #row.article])],
      row.published,
      {
        row.measured
        for line in (row.measure, row.notes, row.at("rule", default: "")) {
          if line != "" [\ #aside(line)]
        }
      },
      [#verdict(row.verdict) #if "evidence" in row [\ #aside[evidence: #row.evidence]]],
    ).map(cell => table.cell(breakable: false, cell)))
    .flatten(),
)

= The four headlines

#claim-table(run.headlines)

#aside[
  _Reproduced_: the effect, at about the published size. _Same effect_: it is there, but its size differs or cannot
  be compared. _Inconclusive_: the result falls between the rules. The claims table gives each rule.
]

= What to do

#if run.cache_failed [
  - The cache did not work here. Run `labutils check` on this server, and look for a proxy or setting that changes
    each request.
]
#for line in run.advice [- #line]
#if run.advice.len() == 0 and not run.cache_failed [
  This run confirmed none of the headlines, so it supports no advice.
]

#pagebreak()

#for section in run.sections [
  = #section.title
  #for piece in section.items {
    if piece.kind == "text" {
      par(piece.text)
    } else if piece.kind == "figure" {
      figure(image(piece.file, width: 92%), caption: piece.text)
    } else {
      show figure: set block(breakable: piece.rows.len() > 20)
      figure(plain-table(piece.rows), caption: piece.text)
    }
  }
  #if section.claims.len() > 0 [
    These verdicts are this notebook's own, and appear nowhere else in the report.
    #claim-table(section.claims)
  ]
]

= All claims

#if run.measured.len() > 0 { claim-table(run.measured) }

#if run.unmeasured.len() > 0 [
  == Not measured

  #table(
    columns: (1.7fr, 0.9fr, 1.6fr),
    table.header[Claim][Published][Why not],
    ..run
      .unmeasured
      .map(row => ([#row.statement #aside[(#row.id, article #row.article)]], row.published, row.notes))
      .flatten()
      .map(cell => table.cell(breakable: false, cell)),
  )
]

= Method

Each trial starts cold, with a fresh random number at the head of its prompt, after a warm-up request that is stored
but not counted. Timed requests ask for one output token, except where output is what is measured, and the
assistant's turns are scripted. A reply whose token
count falls short of what was sent stops the study.

Ratios are taken within a trial, and a value is their median. From six trials up it has a distribution-free interval
of at least 95%; below that, the range. #if run.format > 1 [A hit is sent up to five times. While an interval crosses a
threshold, trials are added up to 12 and then 24, with intervals widened to keep that coverage.] Traces and logs are resampled by conversation instead. A verdict needs the whole interval or range inside one rule, and the rules
are fixed before a run. A cached-token figure is _reported_ by the server, _expected_ from the prompts
that were built, or _inferred_ from time, and says which.

*A trap in the script of article 1.* It sets no context size, and its prompt is 8,800 characters, not the 21,600 that the
text states. At Ollama's default context the prompt can be cut without an error, which hides most of the speedup.
This study repeats the article's sentence until the server's own count is reached, and on Ollama sets the context.

= Limits

This is one machine on one day. Intervals on times describe the spread between its trials, not between machines. The timed
prompts are synthetic, but for any replayed breaks: they show what a break costs, not how often one happens. Real agents
talk to a scripted model, once in each scenario, so their share of breaks is that of the scenarios. Article 2 measured a fleet of GPUs
with far larger models, so only the shape of its results can carry over. Load from other programs is recorded for the
processor only; a busy GPU shows, if at all, as drift in a read that is repeated between experiments.

= Sources

#enum(..run.articles.map(article => [#article]))

Where traces are shown, they are WEKA's anonymised Claude Code traces (github.com/callanjfox/kv-cache-tester,
Apache-2.0), or data in their format.
