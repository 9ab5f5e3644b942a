// The look that all reports share. Text comes from content.json as strings, which Typst never reads as markup.

#let paper(title, body) = {
  set document(title: title, date: none)
  set page(paper: "a4", margin: (x: 2cm, y: 1.9cm), numbering: "1")
  set text(font: ("Libertinus Serif", "New Computer Modern", "DejaVu Sans Mono"), size: 10.5pt)
  set par(justify: true)
  set table(stroke: (x, y) => (bottom: if y == 0 { 0.6pt } else { 0.3pt + luma(200) }), inset: (x: 4pt, y: 4pt))
  show regex("n = \\d+|\\d[\\d.,]* s\\b|--[a-z-]+"): box // never split across lines
  show table: set par(justify: false)
  show table: set text(size: 9pt, hyphenate: false)
  show table.cell.where(y: 0): strong
  show figure.caption: set text(size: 9pt)
  show figure: set block(above: 1.3em, below: 1.3em)
  show heading.where(level: 1): set text(size: 13pt)
  text(size: 20pt, weight: "bold", title)
  parbreak()
  body
}

#let aside(body) = text(size: 8pt, fill: luma(75), body)

#let callout(lines, color) = if lines.len() > 0 {
  block(width: 100%, inset: 7pt, fill: color.lighten(90%), stroke: (left: 2.5pt + color), {
    set text(size: 9.5pt)
    lines.map(line => [#line]).join(parbreak())
  })
}
#let notices(lines) = callout(lines, rgb("#de8f05"))
#let problems(lines) = callout(lines, rgb("#c0392b"))

#let verdict(name) = {
  let colors = (
    "reproduced": rgb("#029e73"),
    "same effect": rgb("#0173b2"),
    "not reproduced": rgb("#d55e00"),
    "outdated": rgb("#cc78bc"),
  )
  let color = colors.at(name, default: luma(130))
  box(fill: color.lighten(82%), inset: (x: 3pt), outset: (y: 2.5pt), radius: 2pt, strong(name))
}

#let plain-table(rows) = table(
  columns: rows.first().len(),
  align: (x, y) => if x == 0 { left } else { right },
  table.header(..rows.first()),
  ..rows.slice(1).flatten(),
)
