"""recognize.py audit."""

from collections.abc import Iterator

from cat2real.audit.auditor import Audit, Auditor
from cat2real.audit.findings import STATUSES
from cat2real.audit.history import bay_name
from cat2real.audit.photos import OK
from cat2real.audit.plans import slots_for
from cat2real.commands.flags import Flags, reading_of
from cat2real.commands.indexing import open_recognizer
from cat2real.errors import UserError
from cat2real.feedback import note, progress
from cat2real.reports.audit import check_folder, write_audit


def audit(flags: Flags) -> None:
    check_folder(flags.out)
    recognizer = open_recognizer(flags)
    auditor = Auditor(recognizer, flags.plan, flags.since, flags.share_by, flags.shelves_from, reading_of(flags))
    if auditor.plan and not any(slots_for(auditor.plan, bay_name(bay)) for bay in flags.bays):
        raise UserError(
            f"{flags.plan} has the bays {', '.join(list(auditor.plan)[:20])}, and none of them is given: "
            "call each folder of photos as the plan calls its bay"
        )
    if recognizer.detector and not recognizer.detector.knows_shelves:
        note(f"{flags.detector} has not learnt rails and gaps, so no gap is found: run `recognize.py train-detector`")

    def audits() -> Iterator[Audit]:
        for bay in progress(dict.fromkeys(flags.bays), "auditing", "bay"):
            result = auditor.audit(bay)
            problems = [
                f"{row['image']}: {row['status']}: {row['note']}" for row in result.photos if row["status"] != OK
            ]
            for line in problems + [f"{bay}: {text}" for text in result.notes]:
                note(line)
            if any(row["planned_row"] is not None for row in result.products):
                note(f"{bay}: the plan's shelves are taken to count from the {result.shelves_from}")
            yield result

    totals = write_audit(flags.out, auditor, audits())
    print(", ".join(f"{totals[status]} {status}" for status in STATUSES if totals[status]) or "no product was found")
    print(flags.out / "audit.html")
