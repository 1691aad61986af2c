"""Self-contained HTML pages from the templates beside this file. Jinja escapes all text."""

import base64
import io
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import jinja2
from PIL import Image

from cat2real.data.images import load_image
from cat2real.data.pictures import BadImage, Picture
from cat2real.data.writing import text_file

LONGEST_TEXT = 300  # characters of a name


class Figure(NamedTuple):
    picture: Picture | None
    title: str
    caption: str = ""
    kind: str = ""  # crop, right or wrong


def product_label(product: str, name: str | None) -> str:
    return f"{name} ({product})" if name else product


def write_page(path: Path, template: str, **values: object) -> None:
    with text_file(path) as file:
        file.writelines(environment().get_template(template).generate(values))


def render(template: str, **values: object) -> str:
    return environment().get_template(template).render(values)


def environment() -> jinja2.Environment:
    """A new one for each page, since its thumbnails are of files that may change."""
    made = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.filters |= {"thumbnail": lru_cache(maxsize=None)(thumbnail), "short": lambda text: text[:LONGEST_TEXT]}
    return made


def thumbnail(picture: Picture | None) -> str:
    try:
        return data_url(load_image(picture, 200)) if picture else ""
    except BadImage:
        return ""


def data_url(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=75, comment=b"")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
