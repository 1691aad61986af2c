"""An audit's folder: its tables, audit.xlsx, audit.html, and what the next audit needs."""

import base64
import tempfile
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from cat2real.audit import history
from cat2real.audit.auditor import TABLES, Audit, Auditor, Row
from cat2real.audit.findings import BESIDE, STATUSES, Spot
from cat2real.audit.photos import OK
from cat2real.data.overwriting import REPORT, Kind, check_outputs, header, refuse_added_columns
from cat2real.data.tables.workbooks import write_workbook
from cat2real.data.writing import write_json, write_table
from cat2real.reports.page import render, write_page

TO_FIX = ("missing", "low", "misplaced", "unplanned", "check")


def headers(share_by: str | None) -> dict[str, list[str]]:
    """The column `group` has the name of the catalog's column."""
    tables = {name: columns.split() for name, columns in TABLES.items()}
    return tables | {"shares": [share_by or name if name == "group" else name for name in tables["shares"]]}


def check_folder(out: Path) -> None:
    """A new audit may replace an earlier one, unless the user has changed it."""
    kinds = {
        f"{name}.csv": Kind(name, header("bay", own[-1] if name != "products" else "planned"))
        for name, own in headers(None).items()
    }
    kinds |= {"audit.html": REPORT, history.FILE: Kind("an audit", history.FORMAT.encode())}
    kinds["audit.xlsx"] = Kind("an unchanged audit", b"cat2real workbook of products")
    check_outputs((out / name, kind) for name, kind in kinds.items())
    for name, columns in headers(None).items():
        refuse_added_columns(out / f"{name}.csv", columns, free=1 if name == "shares" else None)


def write_audit(out: str | Path, auditor: Auditor, audits: Iterable[Audit]) -> Counter[str]:
    """Returns how many products have each status. The bays go by one at a time, and their photos wait on the disk."""
    out, columns = Path(out), headers(auditor.share_by)
    check_folder(out)
    out.mkdir(parents=True, exist_ok=True)
    tables: dict[str, list[list[Any]]] = {name: [] for name in columns if name != "shares" or auditor.share_by}
    memories, summary = [], []
    with ExitStack() as stack:
        fixes, bays = (
            stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace", dir=out))
            for _ in range(2)
        )
        for number, audit in enumerate(audits):
            for name, rows in tables.items():
                rows += [list(row.values()) for row in getattr(audit, name)]
            memories.append(audit.memory)
            retakes = sum(row["status"] != OK for row in audit.photos)
            summary.append((audit.bay, Counter(row["status"] for row in audit.products), len(audit.gaps), retakes))
            shown = shown_bay(auditor, audit, number)
            fixes.write(render("audit_fixes.html", **shown))
            bays.write(render("audit_bay.html", **shown))
        for file in (fixes, bays):
            file.seek(0)
        totals = sum((counts for _, counts, *_ in summary), Counter[str]())
        write_page(
            out / "audit.html",
            "audit.html",
            summary=summary,
            totals=totals,
            statuses=STATUSES,
            fixes=fixes,
            bays=bays,
        )
    for name, rows in tables.items():
        with write_table(out / f"{name}.csv", columns[name]) as write:
            for row in rows:
                write(row)
    if "shares" not in tables:
        (out / "shares.csv").unlink(missing_ok=True)
    write_workbook(out / "audit.xlsx", {name: [columns[name], *rows] for name, rows in tables.items()})
    write_json(out / history.FILE, history.as_json(memories))
    return totals


def needs_fixing(row: Row) -> bool:
    return row["status"] in TO_FIX and BESIDE not in row["note"]


def shown_bay(auditor: Auditor, audit: Audit, number: int) -> dict[str, Any]:
    """Each photo is in the page once, and a product's place is a window on it."""
    gallery, findings = auditor.recognizer.gallery, audit.findings
    photos: dict[str, dict[str, Any]] = {
        photo.name: dict(
            id=f"photo-{number}-{i}",
            photo=photo,
            data=base64.b64encode(photo.jpeg).decode(),
            marks=[],
            gaps=[gap.spot.box for gap in findings.gaps if gap.spot.photo.name == photo.name],
        )
        for i, photo in enumerate(audit.read)
    }
    rows = []
    for i, row in enumerate(audit.products, 1):
        spots, entry = findings.products[row["product_id"]].spots(), gallery.primaries.get(row["product_id"])
        spots += [gap.spot for gap in findings.gaps if gap.product == row["product_id"]]
        rows.append(row | dict(number=i, packshot=entry and entry.picture(gallery.root), window=window(spots)))
        for photo, box in findings.everywhere(row["product_id"]):
            photos[photo.name]["marks"].append((box, rows[-1]))
    return dict(
        audit=audit,
        number=number,
        photos=photos,
        rows=rows,
        fixes=list(filter(needs_fixing, rows)),
        share_by=auditor.share_by,
    )


def window(spots: list[Spot]) -> dict[str, Any] | None:
    """On the first one's photo."""
    if not spots:
        return None
    photo = spots[0].photo
    boxes = np.array([spot.box for spot in spots if spot.photo.name == photo.name])
    view = " ".join(f"{value:.0f}" for value in np.concatenate(around(boxes, photo.survey.size)))
    return dict(photo=photo.name, view=view, boxes=boxes.tolist())


def around(boxes: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The corner and the sides of the part of a photo that has these boxes, and enough neighbours to find them by."""
    low, high = boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)
    sides = np.minimum(size, np.array([2, 1]) * max(1.7 * (high - low)[1], 0.8 * (high - low)[0]))
    return ((low + high - sides) / 2).clip(0, size - sides), sides
