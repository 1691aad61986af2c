"""The parts of a self-contained HTML page. All text is escaped unless it is already `Html`."""

import base64
import io
from collections.abc import Iterable, Sequence
from functools import lru_cache
from html import escape
from pathlib import Path

from PIL import Image

from cli import write_text
from images import BadImage, Picture, load_image

COLOURS = ("#1f6fb2", "#c8571b", "#2b8a57")
STYLE = """
body{font:15px/1.45 system-ui,sans-serif;color:#1c2126;background:#fff;max-width:1100px;margin:auto;padding:16px}
body{overflow-wrap:anywhere}
h2{margin:1.8em 0 .3em;border-bottom:1px solid #d9dee3}p{color:#4d5761;margin:.4em 0}
.warning{color:#8a2400;background:#fff1e8;padding:8px}
.tiles,.charts,.row{display:flex;flex-wrap:wrap;gap:10px;margin:10px 0}
.tile{background:#f1f4f7;padding:10px 14px;flex:1 1 130px}.tile b{display:block;font-size:26px}
.cards{display:flex;flex-wrap:wrap;column-gap:36px}.cards .row{flex-wrap:nowrap}
.wide{border-bottom:1px solid #e6eaee;padding-bottom:8px}
figure{margin:0;width:104px;font-size:12px;line-height:1.25;flex:none}figure b{display:block}
figure img,.gone{width:98px;height:98px;object-fit:contain;border:3px solid #e6eaee;display:block}
.right img{border-color:#2b8a57}.wrong img{border-color:#c93a2c}.crop img{border-color:#1c2126}
.scroll{max-height:420px;overflow:auto}table{border-collapse:collapse;width:100%;max-width:700px}
th,td{padding:3px 8px;text-align:right;border-bottom:1px solid #e6eaee}th{position:sticky;top:0;background:#fff}
td+td,th+th{white-space:nowrap}th:first-child,td:first-child{text-align:left}
.chart{width:356px;max-width:100%}svg{width:100%;display:block}.chart text{font-size:12px;fill:#4d5761}
.shelf{position:relative;display:inline-block}.shelf img{max-width:100%;display:block}
.box{position:absolute;box-sizing:border-box;border:2px solid var(--c);--c:#b06a00;overflow:hidden}
.box{font-size:11px;line-height:1.15}.box.ok{--c:#1d7244}.box span{background:var(--c);color:#fff}
.box:hover{overflow:visible;z-index:1}
"""


class Html(str):
    """Markup made here, as opposed to anyone's text."""


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    pairs = "".join(f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items())
    inner = "".join(child if isinstance(child, Html) else escape(str(child)[:300]) for child in children)
    return Html(f"<{name}{pairs}>" + ("" if name in ("img", "meta") else f"{inner}</{name}>"))


def write_page(path: Path, title: str, parts: Iterable[Html]) -> None:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width"),
        tag("title", title),
        tag("style", Html(STYLE)),
    )
    html = "<!doctype html>" + tag("html", head, tag("body", tag("h1", title), *parts), lang="en")
    write_text(path, html.encode(errors="replace").decode())


def section(title: str, explanation: str, *parts: Html) -> Html:
    """Nothing, if there is nothing to show."""
    return tag("section", tag("h2", title), tag("p", explanation), *parts) if any(parts) else Html()


def tiles(values: Iterable[tuple[str, object]]) -> Html:
    return tag("div", *(tag("div", tag("b", value), label, class_="tile") for label, value in values), class_="tiles")


def grid(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    lines = [tag("tr", *(tag("td", f"{c:.1f}" if isinstance(c, float) else c) for c in row)) for row in rows]
    return tag("div", tag("table", tag("tr", *(tag("th", name) for name in header)), *lines), class_="scroll")


def cards(rows: Iterable[Iterable[Html]], wide: bool = False) -> Html:
    """Groups of figures: each on a line of its own if `wide`, else as many as fit."""
    groups = [tag("div", *row, class_="row wide" if wide else "row") for row in rows]
    return tag("div", *groups, class_="" if wide else "cards") if groups else Html()


def figure(picture: Picture | None, title: str, caption: str = "", kind: str = "") -> Html:
    image = tag("div", "no image", class_="gone")
    if picture and (source := thumbnail(picture)):
        image = tag("img", src=source, alt=caption, title=picture.path)
    return tag("figure", image, tag("figcaption", tag("b", title), caption), class_=kind)


@lru_cache(maxsize=512)
def thumbnail(picture: Picture) -> str:
    try:
        return data_url(load_image(picture, 140))
    except BadImage:
        return ""


def data_url(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=75, comment=b"")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def chart(title: str, x_label: str, lines: dict[str, list[tuple[float, float]]]) -> Html:
    """A line chart in SVG, of at most about 200 points a line."""
    points = [point for line in lines.values() for point in line]
    if not points:
        return Html()
    xs, ys = zip(*points, strict=True)
    right, low = max(xs) or 1, min(ys)
    span = max(ys) - low or 1

    def at(x: float, y: float) -> tuple[float, float]:
        return round(46 + 296 * x / right, 1), round(160 - 130 * (y - low) / span, 1)

    parts = []
    for share in (0, 0.5, 1):
        x, y = at(share * right, low + share * span)
        parts += [
            tag("path", d=f"M46 {y}H342", stroke="#d9dee3"),
            tag("text", f"{low + share * span:.3g}", x=41, y=y + 4, text_anchor="end"),
            tag("text", f"{share * right:.0f}", x=x, y=177, text_anchor="middle"),
        ]
    for i, (name, line) in enumerate(lines.items()):
        colour, shown = COLOURS[i % len(COLOURS)], [at(*p) for p in line[:: len(line) // 200 + 1] + line[-1:]]
        parts += [
            tag(
                "polyline",
                points=" ".join(f"{x},{y}" for x, y in shown),
                fill="none",
                stroke=colour,
                stroke_width=2,
                stroke_linecap="round",
            ),
            tag("text", name[-24:], x=46 + 300 * i // len(lines), y=16, style=f"fill:{colour}"),
        ]
    svg = tag("svg", *parts, tag("text", x_label, x=194, y=194, text_anchor="middle"), viewBox="0 0 364 200")
    return tag("div", tag("b", title), svg, class_="chart")
