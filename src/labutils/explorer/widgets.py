"""The widgets that ipywidgets lacks: a chart, HTML to choose from, and a slider whose number can be typed."""

import base64
import re
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any

import ipywidgets as widgets
import msgspec
import traitlets
from anywidget import AnyWidget

from labutils.common.errors import LabError

Figure = dict[str, Any]  # Plotly's `data` and `layout`. Its own classes would check them too slowly for a slider.

LABELLED = {"style": {"description_width": "initial"}}

_COUNT = re.compile(r"(?P<whole>\d+|\d{1,3}(?:[,.\s'_]\d{3})+)|(?P<thousands>\d+(?:\.\d+)?)\s*k", re.IGNORECASE)
_PERCENTAGE = re.compile(r"(?P<number>\d*[.,]?\d+)\s*%?")


def _static(name: str) -> str:
    return (files(__package__) / "static" / name).read_text("utf-8")


class PageRules(AnyWidget):
    """Shows nothing, but brings the explorer's style sheet and its handling of keys and clicks."""

    _esm = _static("page.js")
    _css = _static("explorer.css")


class _PlotlyLoader(AnyWidget):
    _esm = _static("load_plotly.js")
    script = traitlets.Unicode().tag(sync=True)


@cache
def load_plotly() -> AnyWidget:
    """Send Plotly's script to the browser, once for all charts. It comes from the installed package, so offline too."""
    return _PlotlyLoader(script=(files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"))


class Chart(AnyWidget):
    _esm = _static("chart.js")
    figure = traitlets.Unicode().tag(sync=True)

    def show(self, title: str, data: list[dict[str, Any]], height: int = 340, **layout: Any) -> None:
        frame = {
            "title": {
                "text": title,
                "x": 0.005,
                "xref": "container",
                "y": 1,
                "pad": {"t": 10},
                "yanchor": "top",
                "font": {"size": 14, "weight": "bold"},
            },
            "height": height,
            "margin": {"l": 10, "r": 10, "t": 36, "b": 10},
            "legend": {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"},
            "hovermode": "closest",
            "hoverlabel": {"namelength": -1},
        }
        self.figure = msgspec.json.encode({"data": data, "layout": frame | layout}).decode()

    def on_png(self, receive: Callable[[bytes], None]) -> None:
        self.on_msg(lambda _, content, __: receive(base64.b64decode(content)))

    def ask_for_png(self) -> None:
        """The browser draws it, and the function given to `on_png` receives it."""
        self.send("png")


class Choices(AnyWidget):
    _esm = _static("choices.js")
    html = traitlets.Unicode().tag(sync=True)
    value = traitlets.Unicode().tag(sync=True)


class NumberField(widgets.HBox):
    """A slider beside a box. A number that is typed is taken as it is, or refused with the reason in `problem`."""

    value = traitlets.Float()
    problem = traitlets.Unicode()

    def __init__(self, name: str, low: float, high: float, step: float = 1, is_share: bool = False) -> None:
        self._name, self._is_share = name, is_share
        self.slider = widgets.FloatSlider(
            min=low, max=high, step=step, description=name, readout=False, style={"description_width": "205px"}
        )
        self.slider.layout.width = "365px"
        self.box = widgets.Text(self._written(low), continuous_update=False, layout={"width": "80px"})
        super().__init__([self.slider, self.box], value=low)
        self.slider.observe(lambda change: self.set(change.new), "value")
        self.box.observe(self._typed, "value")

    def set(self, value: float) -> None:
        self.value = value
        self.slider.value, self.box.value, self.problem = value, self._written(value), ""

    def _typed(self, change: Any) -> None:
        if change.new == self._written(self.value):
            self.problem = ""
            return
        try:
            self.set(self._parsed(change.new.strip()))
        except LabError as error:
            self.problem = str(error)

    def _written(self, value: float) -> str:
        return f"{100 * value:.6g}%" if self._is_share else f"{value:,.0f}"

    def _parsed(self, text: str) -> float:
        value = None
        if self._is_share and (share := _PERCENTAGE.fullmatch(text)):
            value = float(share["number"].replace(",", ".")) / 100
        elif not self._is_share and (count := _COUNT.fullmatch(text)):
            value = float(re.sub(r"\D", "", count["whole"])) if count["whole"] else 1000 * float(count["thousands"])
        if value is None or not self.slider.min <= value <= self.slider.max:
            low, high = self._written(self.slider.min), self._written(self.slider.max)
            kind = "percentage" if self._is_share else "whole number"
            raise LabError(f"“{self._name}” takes a {kind} from {low} to {high}, and “{text}” is not one.")
        return value


def set_options(control: widgets.Dropdown, options: dict[str, Any]) -> None:
    """Change a menu's labels and values, keeping the choice if it is still there."""
    pairs, chosen = tuple(options.items()), control.value
    if pairs != control.options:
        control.options = pairs
        control.value = chosen if chosen in options.values() else pairs[0][1]
