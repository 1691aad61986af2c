"""What a sync would do, held against what an ordinary night does. A bad night must leave yesterday's index."""

from collections import defaultdict
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

from cat2real.data.annotations.reviews import FOLDER
from cat2real.errors import UserError
from cat2real.recognition.index_file import PACKSHOT, REVIEWED, Entry
from cat2real.recognition.listing import Listed

MANY = 3  # pictures that change hands, or that become one. Two products may well swap theirs


class Allowed(NamedTuple):
    """The flags --allow-removal and --allow-changes."""

    removal: bool = False
    changes: bool = False


def check_sync(old: list[Entry], listed: list[Listed], new: list[Entry], allowed: Allowed, left: Path | None) -> None:
    """`left` is the last sync's data folder, if tonight's is another."""
    check_losses(old, listed, new, allowed.removal)
    before, after = owners(old), owners(new)
    causes = one_picture_for_many(before, after), shifted(before, after), cut_off(before, after), reused(old, new)
    if not allowed.changes and (cause := next(filter(None, [*causes, left and without_reviews(old, new, left)]), None)):
        raise UserError(f"{cause}. The index is unchanged. If that is meant, pass --allow-changes")


def check_losses(old: list[Entry], listed: list[Listed], new: list[Entry], allowed: bool) -> None:
    """Stop an export that has gone wrong. Products go because they are no longer listed, or have no readable image."""
    packshots = [item for item in listed if item.entry.kind == PACKSHOT]
    if not new or all(item.picture.problem for item in packshots):
        raise UserError("the catalog has no readable image: check its paths, and the problems listed above")
    had, has = ({entry.product for entry in entries} for entries in (old, new))
    wanted, left_out = {item.entry.product for item in packshots}, len(packshots) - sum(e.kind == PACKSHOT for e in new)
    for lost, total, what in (
        (len(had - has), len(had), "remove {} of {} products"),
        (len((had | wanted) - has), len(had | wanted), "lose {} of {} products, counting those with no readable image"),
        (left_out, len(packshots), "leave out {} of {} images, which cannot be read"),
    ):
        if lost > total / 5 and not allowed:
            raise UserError(
                f"this export would {what.format(lost, total)}: over a fifth. If that is meant, pass --allow-removal"
            )


def owners(entries: list[Entry]) -> dict[str, set[str]]:
    """The products that have each packshot, by its content."""
    found = defaultdict(set)
    for entry in entries:
        if entry.kind == PACKSHOT:
            found[entry.content].add(entry.product)
    return dict(found)


def one_picture_for_many(before: dict[str, set[str]], after: dict[str, set[str]]) -> str | None:
    """Variants that shared a picture may share a new one."""
    lost = {product: content for content, had in before.items() for product in had - after.get(content, set())}
    for content, products in after.items():
        takers = products - before.get(content, set())
        if len({lost[product] for product in takers if product in lost}) >= MANY:
            return f"{len(takers)} products would get one and the same picture, such as a placeholder: {some(takers)}"
    return None


def shifted(before: dict[str, set[str]], after: dict[str, set[str]]) -> str | None:
    known = set[str]().union(*before.values())
    moved = [(now - had) & known for content, now in after.items() if (had := before.get(content)) and had - now]
    if sum(map(bool, moved)) < MANY:
        return None
    takers = set[str]().union(*moved)
    return f"{len(takers)} products would get other products' packshots, as when a column is shifted: {some(takers)}"


def cut_off(before: dict[str, set[str]], after: dict[str, set[str]]) -> str | None:
    """An export that ends within its last id."""
    last = next(reversed(after))
    had, has = before.get(last, set()), after[last]
    pairs = [(whole, part) for whole in had - has for part in has - had if whole.startswith(part)]
    return "the id {} would become {}, as when the export is cut off".format(*pairs[0]) if pairs else None


def reused(old: list[Entry], new: list[Entry]) -> str | None:
    """An id that has gone to another product must not take the old one's labelled photos along."""
    labelled = {entry.product for entry in old if entry.kind >= REVIEWED}
    labelled &= {entry.product for entry in new if entry.kind >= REVIEWED}
    had, has = ({(e.product, e.content) for e in entries if e.kind == PACKSHOT} for entries in (old, new))
    was, now = ({entry.product: entry.name for entry in entries} for entries in (old, new))
    for product in sorted(labelled - {product for product, _ in had & has}):
        if was[product] and SequenceMatcher(None, was[product].casefold(), now[product].casefold()).ratio() < 0.5:
            return (
                f"the id {product} was {was[product]}, and would be {now[product]} with another packshot, so the old "
                "product's labelled photos would answer as the new one: give it a new id, or remove those labels"
            )
    return None


def without_reviews(old: list[Entry], new: list[Entry], left: Path) -> str | None:
    products = {entry.product for entry in new}
    count = sum(entry.kind == REVIEWED and entry.product in products for entry in old)
    if not count or any(entry.kind == REVIEWED for entry in new):
        return None
    return f"{count} labels of the review page would be lost: copy {left / FOLDER} into the new data folder"


def some(products: set[str]) -> str:
    return ", ".join(sorted(products)[:8]) + ", ..." * (len(products) > 8)
