"""The settings that go beyond common.py's Recipe, which source of a setting wins, and which have no effect."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

from cat2real.errors import UserError

DEFAULT_BACKBONE = "google/siglip-base-patch16-224"
FOR_LATER_STAGES = ("negatives", "views", "threshold", "drop_share")  # stage 1 only hands these on
Values = Mapping[str, Any]  # settings, by their names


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
    pull: float = 0.0
    rivals: int | None = None
    most_images: int | None = None
    least_queries: int = 0
    shelf_context: str = "off"


class Settings(NamedTuple):
    recipe: Any
    extras: Extras
    preset: str | None
    chosen: dict[str, Any]  # by a flag of this stage or of an earlier one. The next stage inherits these and the preset
    origins: dict[str, str]  # where each value comes from

    @property
    def values(self) -> dict[str, Any]:
        return asdict(self.recipe) | asdict(self.extras)


def resolve(recipe_class: Any, presets: Mapping[str, Values], flags: Values, parent: Values) -> Settings:
    """Flags win over earlier stages' flags, those over the preset, and that over the defaults.

    `parent` is the record of the checkpoint that the stage starts from, or empty.
    """
    defaults = asdict(recipe_class()) | asdict(Extras())
    given = {name: flags[name] for name in defaults if name in flags}
    inherited = {name: value for name, value in parent.get("chosen", {}).items() if name in defaults}
    preset = flags.get("preset") or parent.get("preset")
    if preset and preset not in presets:
        raise UserError(f"the checkpoint was trained with --preset {preset}, which common.py lacks: give another")
    of_preset = presets[preset] if preset else {}
    if unknown := sorted(of_preset.keys() - defaults.keys()):
        raise UserError(f"the preset {preset} in common.py has {unknown[0]}, which is not a setting")
    if flags.get("preset"):  # it leaves no trace of another
        inherited = {name: value for name, value in inherited.items() if not any(name in p for p in presets.values())}
    if parent:
        inherited |= model_of(parent, given, of_preset if preset != parent["preset"] else {})
    if "drop_share" in given:
        given.setdefault("threshold", None)

    layers = {"defaults": defaults, f"--preset {preset}": of_preset, "the checkpoint": inherited, "flags": given}
    values = {name: value for layer in layers.values() for name, value in layer.items()}
    origins = {name: origin for origin, layer in layers.items() for name in layer}
    recipe, extras = (kind(**{f.name: values[f.name] for f in fields(kind)}) for kind in (recipe_class, Extras))
    return Settings(recipe, extras, preset, inherited | given, origins)


def model_of(parent: Values, given: Values, new_preset: Values) -> dict[str, Any]:
    """The checkpoint's backbone and size. A new preset that wants others is refused, unless flags overrule it."""
    held = {name: parent["settings"][name] for name in ("backbone", "size")}
    if given.get("backbone", held["backbone"]) != held["backbone"]:
        raise UserError(f"the checkpoint holds {held['backbone']}: drop --backbone")
    wanted = {"backbone": new_preset.get("backbone", held["backbone"]), "size": new_preset.get("size")}
    if new_preset and (clashes := [name for name in held if name not in given and wanted[name] != held[name]]):
        raise UserError(
            f"this preset is for {as_flags(wanted, clashes)}, and the checkpoint was trained with another. Start "
            f"from stage 1 with no --ckpt, or keep the checkpoint's by passing {as_flags(held, clashes)}"
        )
    return held


def without_effect(values: Values) -> dict[str, str]:
    """The settings that others switch off, each with the reason."""
    cases = {
        "margin": (values["loss"] == "softmax", "--loss softmax has no margin"),
        "temperature": (values["loss"] == "triplet", "--loss triplet has no temperature"),
        "crowding": (values["correction"] == "off", "it belongs to the correction, which is off"),
        "pull": (values["correction"] == "off", "it belongs to the correction, which is off"),
        "drop_share": (values["threshold"] is not None, "--threshold takes its place"),
        "layer_decay": (values["train_blocks"] in (0, 1), "no block below the top one trains"),
    }
    return {name: reason for name, (applies, reason) in cases.items() if applies}


def bypassed(values: Values) -> dict[str, str]:
    """The functions of common.py that a stage never calls under these settings, each with the reason."""
    reasons: dict[str, str] = {}
    if values["loss"] == "softmax":
        reason = "--loss softmax takes its place. Edit cat2real/training/losses.py, or pass --loss triplet"
        reasons |= dict.fromkeys(("triplet_loss", "triplet_losses", "squared_distance"), reason)
    augments_queries = values["catalog_share"] and values["catalog_queries"] == "augmented"
    if not (values["augment"] or values["augment_crops"] or augments_queries):
        reasons["augment"] = "these settings augment nothing. Pass --augment 0.5 or --catalog-queries augmented"
    return reasons


def as_flags(values: Values, names: Iterable[str]) -> str:
    """As they would be typed."""

    def typed(value: object) -> str:
        return "auto" if value is None else " ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)

    return " ".join(f"--{name.replace('_', '-')} {typed(values[name])}" for name in names)
