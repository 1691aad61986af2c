"""What an audit keeps for the next one, in audit.json; and what has changed since."""

import base64
import json
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from cat2real.audit.findings import Findings
from cat2real.audit.plans import Slot
from cat2real.errors import UserError, refuse_newer

FILE, FORMAT, VERSION = "audit.json", "cat2real audit", 1
DEFINITE = ("ok", "low", "missing", "misplaced", "unplanned")


class Memory(NamedTuple):
    """Of one bay."""

    bay: str
    statuses: dict[str, str]  # each product's last definite one, which may be from an audit before that
    layout: list[Slot]  # which serves as the plan of a bay that has none
    photos: dict[str, bytes]  # their perceptual hashes


def as_json(memories: Iterable[Memory]) -> dict[str, Any]:
    bays = [m._asdict() | {"photos": {n: base64.b64encode(h).decode() for n, h in m.photos.items()}} for m in memories]
    return {"format": FORMAT, "version": VERSION, "bays": bays}


def read_memories(path: Path) -> list[Memory]:
    """From an audit's folder, or from its audit.json."""
    file = path / FILE if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"{path} is not an earlier audit: give the folder that has its {FILE}")
    try:
        content = json.loads(file.read_bytes())
        refuse_newer(file, content["version"], VERSION)
        return [
            Memory(
                str(bay["bay"]),
                dict(bay["statuses"]),
                [Slot(str(product), int(shelf), None, int(wide)) for product, shelf, _, wide, *_ in bay["layout"]],
                {name: base64.b64decode(phash) for name, phash in bay["photos"].items()},
            )
            for bay in content["bays"]
        ]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{file} is damaged, or is not from an audit") from None


def memory_of(bay: str, memories: Iterable[Memory]) -> Memory | None:
    """By the bay's name. Of several stores' bays of that name, the one whose path has most folders in common."""

    def nearness(memory: Memory) -> tuple[int, int]:
        ours, theirs = PurePath(bay).parts, PurePath(memory.bay).parts
        same_end = takewhile(lambda pair: pair[0] == pair[1], zip(ours[::-1], theirs[::-1], strict=False))
        return len(list(same_end)), len(set(ours) & set(theirs))

    same = sorted((m for m in memories if bay_name(m.bay) == bay_name(bay)), key=nearness, reverse=True)
    return same[0] if same and (len(same) == 1 or nearness(same[0]) > nearness(same[1])) else None


def bay_name(bay: str) -> str:
    return PurePath(bay).name or Path(bay).resolve().name


def change(before: str | None, now: str) -> str:
    """Only between two definite statuses, so another framing of the photos changes nothing."""
    if now == "missing" and before in ("ok", "low", "misplaced", "unplanned"):
        return "newly missing"
    if (before, now) in (("missing", "ok"), ("missing", "low"), ("low", "ok")):
        return "refilled"
    return "newly low" if (before, now) == ("ok", "low") else ""


def remember(bay: str, findings: Findings, photos: dict[str, bytes], earlier: Memory | None) -> Memory:
    """The earlier layout stays while it has products that today's photos do not show."""
    statuses = {product: found.status for product, found in findings.products.items() if found.status in DEFINITE}
    layout: list[Slot] = []
    present = [(shelf, c.frame[0], p) for p, f in findings.products.items() if p in statuses for shelf, c in f.seen]
    for shelf, _, product in sorted(present):
        wide = layout.pop().wide if layout and layout[-1][:2] == (product, shelf) else 0
        layout.append(Slot(product, shelf, None, (wide or 0) + 1))
    if earlier and any(statuses.get(slot.product, "missing") == "missing" for slot in earlier.layout):
        known = {slot.product for slot in earlier.layout}
        layout = earlier.layout if known - {slot.product for slot in layout} else layout
    return Memory(bay, (earlier.statuses if earlier else {}) | statuses, layout, photos)
