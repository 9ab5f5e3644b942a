#import "common.typ": *
#let audit = json("content.json")
#show: paper.with("What broke the cache?")

#if "tables" in audit {
  [These data hold counts and no prompts, so they show how often the cache broke, and not why.]
  for part in audit.tables [
    == #part.title
    #plain-table(part.rows)
  ]
} else [
  #audit.overview

  #aside(audit.basis.join(" "))

  #notices(audit.notices)

  #figure(image("requests.svg", width: 100%), caption: [
    One bar for each request. The dark part is what the server has to read: new text and, after a break, old text again.
  ])

  #if audit.fixes.len() > 0 [
    = Causes, costliest first

    #plain-table(audit.costs)

    #aside[
      In tokens. _Prefix lost_: of the previous prompt, from the first difference on. _Uncached_: of the new prompt.
      _Extra work_: what is read again, which is the smaller of the two; of a summary request, all that is uncached.
      Seconds are those of the whole requests.
    ]

    = What to do

    #for (cause, fix) in audit.fixes [- #strong(cause): #fix]
  ]

  #if audit.breaks.len() > 0 [
    = The breaks

    #table(
      columns: (auto, auto, 1fr, 1fr, auto, auto, auto),
      align: (x, y) => if x > 3 { right } else { left },
      table.header[Request][After][Cause][First differs at][Prefix lost][Uncached][Seconds],
      ..audit
        .breaks
        .map(row => {
          row.cells
          if row.text != none {
            (table.cell(colspan: 7, align: left, aside[Before: #raw(row.text.first()) \ After: #raw(row.text.last())]),)
          }
        })
        .flatten(),
    )

    #if audit.more > 0 [Another #audit.more cheaper breaks are counted above, and listed by `--json`.]
  ]
]
