"""Draws nothing. Importing the real one costs each test's kernel over a second, for plots that no report holds.

The tests that run every notebook, on a server and as a replay, use the real one.
"""


def _draw_nothing(*_, **__):
    pass


barplot = histplot = lineplot = scatterplot = stripplot = _draw_nothing
