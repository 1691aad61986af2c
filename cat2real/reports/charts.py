"""Line charts, as the coordinates that templates/parts.html draws."""

from typing import NamedTuple

Point = tuple[float, float]
LEFT, RIGHT, TOP, BOTTOM = 46, 342, 30, 160
MOST_POINTS = 200  # of a line


class Tick(NamedTuple):
    place: float
    label: str


class Chart(NamedTuple):
    title: str
    x_label: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: dict[str, list[Point]]


def charts(x_label: str, titled: dict[str, dict[str, list[Point]]]) -> list[Chart]:
    return [chart(title, x_label, lines) for title, lines in titled.items() if any(lines.values())]


def chart(title: str, x_label: str, lines: dict[str, list[Point]]) -> Chart:
    xs, ys = zip(*(point for line in lines.values() for point in line), strict=True)
    right, low = max(xs) or 1, min(ys)
    span = max(ys) - low or 1

    def at(x: float, y: float) -> Point:
        return round(LEFT + (RIGHT - LEFT) * x / right, 1), round(BOTTOM - (BOTTOM - TOP) * (y - low) / span, 1)

    x_ticks = [Tick(at(x, low)[0], f"{x:.0f}") for x in (0, right / 2, right)]
    y_ticks = [Tick(at(0, y)[1], f"{y:.3g}") for y in (low, low + span / 2, low + span)]
    drawn = {name: [at(*p) for p in line[:: len(line) // MOST_POINTS + 1] + line[-1:]] for name, line in lines.items()}
    return Chart(title, x_label, x_ticks, y_ticks, drawn)
