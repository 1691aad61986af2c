"""What tells one run from another, and one pair of PS and IS from another."""

from types import ModuleType
from typing import Any

from cat2real.model.encoder import Encoder, fingerprint
from cat2real.model.files import Record
from cat2real.sources import PIXELS_TO_VECTORS, package_fingerprint
from cat2real.training import edits
from cat2real.training.selection import Selection, describe
from cat2real.training.similarities import Tie


def identify(stage: int, settings: Record, code: str, encoder: Encoder, selection: Selection) -> Record:
    """A run is its settings, its code, its starting model, and its data's content."""
    catalog, crops, _, val, gallery = selection
    model = [encoder.fingerprint(), encoder.backbone.architecture(), sorted(encoder.trainable())]
    data = [describe(catalog.images, crops, gallery.images, val), catalog.categories]
    return {"run": fingerprint([], [stage, settings, code, model, data]), "settings": settings, "code": code}


def tie_to(encoder: Encoder, selection: Selection, method: ModuleType, recipe: Any) -> Tie:
    n = method.neighbor_count(len(selection.catalog.ids), recipe.neighbors)
    return Tie(
        fingerprint([], [encoder.fingerprint(), describe(selection.catalog.images, selection.crops), n]),
        edits.similarities_fingerprint(vars(method)),
        package_fingerprint(PIXELS_TO_VECTORS),
    )
