// Lays out the document of reporting/document.py. Its text comes as strings, which Typst never reads as markup.

#let report = json("content.json")

#set document(title: report.title, date: none)
#set page(paper: "a4", margin: (x: 1.7cm, top: 1.2cm, bottom: 1.5cm), numbering: "1")
#set text(font: ("Libertinus Serif", "New Computer Modern", "DejaVu Sans Mono"), size: 10pt)
#set par(justify: true, leading: 0.55em, spacing: 0.85em)
#set table(stroke: (x, y) => (bottom: if y == 0 { 0.6pt } else { 0.3pt + luma(200) }), inset: (x: 4.5pt, y: 4pt))
#show regex("n = \\d+|\\d[\\d.,]* m?s\\b|--[a-z-]+|[Aa]rticle \\d"): box // never split across lines
#show list: set par(justify: false)
#show table: set par(justify: false)
#show table: set text(size: 9pt, hyphenate: false)
#show table.cell.where(y: 0): strong
#show heading.where(level: 1): set text(size: 13pt)
#show heading.where(level: 2): set text(size: 11pt)

#let colors = (
  "reproduced": rgb("#029e73"),
  "same effect": rgb("#0173b2"),
  "not reproduced": rgb("#d55e00"),
  "outdated": rgb("#cc78bc"),
  "notice": rgb("#de8f05"),
  "problem": rgb("#c0392b"),
)
#let fills = (
  "cached": rgb("#cfe6f5"),
  "read": rgb("#f6bd85"),
  "changed": rgb("#222222"),
  "published": luma(175),
  "measured": rgb("#0173b2"),
  "none": none,
)

#let small(body) = text(size: 8.5pt, fill: luma(70), body)

#let spans(all) = for (index, span) in all.enumerate() {
  if span.style == "strong" { strong(span.text) } else if span.style == "emphasis" { emph(span.text) } else if span.style == "code" {
    raw(span.text)
  } else if span.style == "note" {
    if index > 0 { linebreak() }
    small(span.text)
  } else if span.style == "verdict" {
    let color = colors.at(span.text, default: luma(130))
    box(fill: color.lighten(82%), inset: (x: 3pt), outset: (y: 2.5pt), radius: 2pt, strong(span.text))
  } else { span.text }
}

#let caption(all) = if all.len() > 0 { block(above: 0.6em, width: 100%, text(size: 9pt, spans(all))) }

#let chart(groups) = {
  set text(size: 9pt, hyphenate: false)
  set par(justify: false)
  for group in groups {
    let bar(row) = (
      small(row.label),
      row.segments
        .map(part => box(
          width: part.share * 99.9%,
          height: if part.fill in ("published", "measured") { 8pt } else { 12pt },
          fill: fills.at(part.fill),
          align(center + horizon, text(size: 8pt, fill: if part.fill == "changed" { white } else { black }, part.text)),
        ))
        .join(),
      row.value,
    )
    block(above: 7pt, below: 0pt, {
      if group.title.len() > 0 {
        block(below: 5pt, grid(columns: (1fr, auto), column-gutter: 8pt, spans(group.title), spans(group.aside)))
      }
      grid(columns: (14%, 1fr, 38%), align: horizon, row-gutter: 3pt, column-gutter: 6pt, ..group.bars.map(bar).flatten())
    })
  }
}

#let element(it) = if it.kind == "heading" {
  heading(level: it.level, it.text)
} else if it.kind == "paragraph" {
  set par(justify: it.spans.all(span => span.style != "verdict"))
  let leads-in = it.spans.all(span => span.style == "strong") // so it stays with what follows
  block(sticky: leads-in, above: if leads-in { 1.3em } else { 0.85em }, below: if leads-in { 0.5em } else { 0.85em }, par(if it.small { small(spans(it.spans)) } else { spans(it.spans) }))
} else if it.kind == "bullets" {
  list(spacing: 0.65em, ..it.entries.map(spans))
} else if it.kind == "command" {
  block(width: 100%, inset: 5pt, fill: luma(243), sticky: true, par(justify: false, raw(it.text)))
} else if it.kind == "callout" {
  let color = colors.at(it.tone)
  block(width: 100%, inset: 6pt, fill: color.lighten(90%), stroke: (left: 2.5pt + color), {
    set text(size: 9pt)
    it.lines.map(line => [#line]).join(parbreak())
  })
} else if it.kind == "figure" {
  block(breakable: false, above: 1.2em, below: 1.2em, {
    align(center, image(it.file, width: 78%))
    caption(it.caption)
  })
} else if it.kind == "chart" {
  block(breakable: false, above: 0.9em, below: 0.9em, {
    chart(it.groups)
    block(above: 8pt, caption(it.caption))
  })
} else if it.kind == "table" {
  let of-words = it.widths.len() > 0
  block(breakable: of-words or it.rows.len() > 20, width: 100%, above: 1.1em, below: 1.1em, {
    align(center, table(
      columns: if of-words { it.widths.map(width => width * 1fr) } else { it.header.len() },
      align: (x, y) => if of-words or x == 0 { left } else { right },
      table.header(..it.header),
      ..it.rows.map(row => row.map(cell => table.cell(breakable: false, spans(cell)))).flatten(),
    ))
    caption(it.caption)
  })
}

#text(size: 19pt, weight: "bold", report.title)

#for it in report.elements { element(it) }
