"""The settings that go beyond common.py's Recipe, the presets, and which source of a setting wins."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

DEFAULT_BACKBONE = "google/siglip-base-patch16-224"


@dataclass(frozen=True)
class Extras:
    backbone: str = DEFAULT_BACKBONE
    size: int | None = None
    patches: int | None = None
    categories: int | None = None
    catalog_queries: str = "augmented"
    head: str = "whole"
    loss: str = "triplet"
    temperature: float = 0.05
    correction: str = "on"
    crowding: float = 0.4
    rivals: int | None = None
    most_images: int | None = None
    least_queries: int = 0
    shelf_context: str = "off"


PRESETS: dict[str, dict[str, Any]] = {
    "paper": dict(
        backbone="facebook/dinov3-vitl16-pretrain-lvd1689m",
        size=384,
        batch=16,
        accumulate=8,
        base_rate=1e-5,
        neighbors=50,
        threshold=0.85,
        augment=1.0,
        correction="off",
    ),
    "best": dict(
        backbone="google/siglip2-base-patch16-224",
        train_blocks=0,
        head="attention+words",
        loss="softmax",
        batch=64,
        base_rate=1.2e-3,
        augment=0.0,
        augment_crops=0.0,
        copies=4,
        catalog_queries="scenes",
        crowding=0.55,
        rivals=1000,
        most_images=10_000,
        least_queries=1024,
        shelf_context="on",
    ),
}
PRESETS["fast"] = PRESETS["best"] | dict(patches=84, head="words")


def resolve(
    recipe_class: Any, flags: Mapping[str, Any], preset: str | None, inherited: Mapping[str, Any]
) -> tuple[Any, Extras]:
    """Flags win over the preset, the preset over the checkpoint, and that over the defaults."""
    settings = asdict(recipe_class()) | asdict(Extras())
    of_presets = {name for values in PRESETS.values() for name in values} if preset else set()
    settings |= {name: value for name, value in inherited.items() if name not in of_presets}  # no trace of another
    settings |= PRESETS[preset] if preset else {}
    settings |= {name: inherited[name] for name in ("backbone", "size") if name in inherited}
    if "drop_share" in flags:
        settings["threshold"] = None
    settings |= flags
    recipe, extras = (kind(**{f.name: settings[f.name] for f in fields(kind)}) for kind in (recipe_class, Extras))
    return recipe, extras
