"""Line charts as SVG text. Every run ends with a dozen, for which a plotting library would take seconds."""

import math
from dataclasses import dataclass
from html import escape
from statistics import fmean

from tercet.runtime.text import printable

WIDTH, HEIGHT = 360, 236
LEFT, RIGHT, TOP, BOTTOM = 52, 344, 36, 196
MAX_POINTS = 240
INK, FAINT, GRID = "#1f2933", "#66727f", "#e6e9ed"

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Line:
    points: Points
    colour: str
    held_out: bool = False
    """Drawn bold, with a dot for each evaluation."""


def chart(title: str, lines: list[Line], x_label: str = "step", is_share: bool = False) -> str:
    """Empty if no line has a point. A share is drawn from 0 to 1, so that a flicker looks like one."""
    drawn = [(line, _thinned(line.points)) for line in lines if line.points]
    if not drawn:
        return ""
    xs, ys = zip(*(point for _, points in drawn for point in points), strict=True)
    ys += (0.0, 1.0) if is_share else ()
    across, up = Axis.over(xs, LEFT, RIGHT, whole=x_label == "step"), Axis.over(ys, BOTTOM, TOP)
    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" rx="8" fill="#fff"/>']
    parts.append(_text(12, 21, title, "start", f'font-size="13" font-weight="600" fill="{INK}"'))
    for y, label in up.ticks():
        parts += [f'<path d="M{LEFT} {y}H{RIGHT}" stroke="{GRID}"/>', _text(LEFT - 6, y + 4, label, "end")]
    parts += [_text(x, BOTTOM + 16, label) for x, label in across.ticks()]
    parts.append(_text((LEFT + RIGHT) / 2, HEIGHT - 8, x_label))
    for line, points in drawn:
        places = [(across.place(x), up.place(y)) for x, y in points]
        if x_label != "step" and not line.held_out:  # noise along both axes would make a scribble of a line
            parts += [f'<circle cx="{x}" cy="{y}" r="2" fill="{line.colour}" opacity=".45"/>' for x, y in places]
            continue
        style = 'stroke-width="2" stroke-dasharray="5 3"' if line.held_out else 'stroke-width="1.5" opacity=".65"'
        path = " ".join(f"{x},{y}" for x, y in places)
        if len(places) > 2 or not line.held_out:  # a line from the start to the end would pass for a measured course
            parts.append(f'<polyline points="{path}" fill="none" stroke="{line.colour}" {style}/>')
        if len(places) == 1 or (line.held_out and len(places) <= 40):
            parts += [f'<circle cx="{x}" cy="{y}" r="4" fill="{line.colour}"/>' for x, y in places]
    return _svg(WIDTH, HEIGHT, "".join(parts), f'role="img" aria-label="{escape(title)}"')


def figure(charts: list[str], legend: list[tuple[str, str]]) -> str:
    """A file of its own: the charts side by side, above each colour's name."""
    width = WIDTH * len(charts)
    parts = [f'<rect width="{width}" height="{HEIGHT + 26}" rx="8" fill="#fff"/>']
    parts += [f'<g transform="translate({WIDTH * n})">{each}</g>' for n, each in enumerate(charts)]
    names = " &#160; ".join(f'<tspan fill="{colour}">{escape(printable(name))}</tspan>' for name, colour in legend)
    parts.append(f'<text x="{width / 2}" y="{HEIGHT + 14}" text-anchor="middle" font-size="12">{names}</text>')
    return _svg(width, HEIGHT + 26, "".join(parts)) + "\n"


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    stride: float
    start: int
    end: int

    @classmethod
    def over(cls, values: tuple[float, ...], start: int, end: int, whole: bool = False) -> "Axis":
        """From pixel `start` to pixel `end`, with ticks at round numbers."""
        low, high = min(values), max(values)
        if high - low <= 1e-4 * max(abs(low), 1e-9):  # a flat line, but for rounding
            room = abs(low) / 10 if abs(low) > 1e-9 else 1.0
            low, high = low - room, high + room
        unit = 10.0 ** math.floor(math.log10((high - low) / 5))
        stride = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= (high - low) / 5)
        if whole:
            return cls(low, high, max(stride, 1), start, end)
        # A value just past a tick, such as a KL of -0.001, does not earn the next one.
        below, above = math.floor(low / stride + 0.2) * stride, math.ceil(high / stride - 0.2) * stride
        return cls(min(low, below), max(high, above), stride, start, end)

    def place(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        counts = range(math.ceil(self.low / self.stride - 1e-6), math.floor(self.high / self.stride + 1e-6) + 1)
        values = [count * self.stride for count in counts]
        return [(self.place(v), f"{v / 1000:g}k" if v and self.stride >= 1000 else f"{v:g}") for v in values]


def _thinned(points: Points) -> Points:
    """Neighbours are averaged, so a long run's page stays small."""
    size = math.ceil(len(points) / MAX_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean([x for x, _ in group]), fmean([y for _, y in group])) for group in groups]


def _text(x: float, y: float, text: str, anchor: str = "middle", style: str = "") -> str:
    return f'<text x="{x}" y="{y:.1f}" text-anchor="{anchor}" {style}>{escape(text)}</text>'


def _svg(width: int, height: int, body: str, attributes: str = "") -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="system-ui, sans-serif" font-size="11" stroke-linejoin="round" fill="{FAINT}" '
        f"{attributes}>{body}</svg>"
    )
