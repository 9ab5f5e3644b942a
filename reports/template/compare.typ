#import "common.typ": *
#let runs = json("content.json")
#let count = runs.letters.len()
#show: paper.with("Prompt caching: runs compared")

#runs.letters.zip(runs.names).map(((letter, name)) => [*#letter* is #name]).join([; ]).
Every difference is taken against A.

#notices(runs.notices)
#problems(runs.problems)

= What differs between the runs

#if runs.different.len() == 0 [
  Nothing that was recorded.
] else [
  Any of these could explain a difference below. The comparison cannot say which one does.

  #table(
    columns: (auto,) + (1fr,) * count,
    table.header([], ..runs.letters),
    ..runs.different.flatten(),
  )
]

#if runs.same.len() > 0 { aside[The same in all: #runs.same.join("; ").] }

#if runs.figure {
  figure(image("times.svg", width: 92%), caption: [Bars are the intervals or ranges of the table.])
}

= Results

#let cell(entry) = table.cell(breakable: false, {
  entry.text
  if entry.note != "" [\ #aside(entry.note)]
  if entry.at("verdict", default: "") != "" [\ #verdict(entry.verdict)]
})
#let results(titles, cells) = table(
  columns: (1fr,) * (titles.len() + 1),
  table.header([], ..titles),
  ..runs.rows.map(row => (cell((text: strong(row.name), note: row.note)), ..cells(row).map(cell))).flatten(),
)
#let against = runs.letters.slice(1).map(letter => [#letter against A])

#if count == 2 {
  results(runs.letters + against, row => row.at("values") + row.differences)
} else [
  #results(runs.letters, row => row.at("values"))
  = Differences
  #results(against, row => row.differences)
]

= Method

A difference is the median over all pairs of one trial from each run: a ratio for times and ratios, a subtraction for
shares and counts. With six trials or more in both runs it has a distribution-free (Mann–Whitney) interval of at least
95%; otherwise the range over the pairs is given. Intervals cover the spread between trials, not that between days, so
two runs of one set-up can differ a little. With this many rows, about one in twenty will also differ by chance.
