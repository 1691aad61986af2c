"""The columns that `predict` writes."""

from collections.abc import Sequence

from cat2real.commands.flags import Flags
from cat2real.commands.results import Row
from cat2real.data.boxes import Named
from cat2real.data.catalog import read_details
from cat2real.data.columns import BOX, plain
from cat2real.data.pictures import box_cells
from cat2real.data.reading import Reading
from cat2real.recognition.decisions import Prediction
from cat2real.recognition.index_file import Facts, data_of

ANSWER = ("status", "product_id", "name", "score", "gap", "matched_image", "note")
PLACE = ("confidence", "shelf_row", "position")


class Columns:
    """The output's columns: ours, then those of the catalog that were asked for, then the input table's own."""

    def __init__(self, flags: Flags, extras: Sequence[str], reading: Reading, facts: Facts) -> None:
        further = [f"{column}_{rank}" for rank in range(2, flags.top + 1) for column in ("product_id", "name", "score")]
        self.place = PLACE if flags.detector else ()
        self.header = ["image", *(BOX if flags.boxes or flags.detector else ()), *self.place, *ANSWER, *further]
        wanted = [name.strip() for name in flags.catalog_columns.split(",")] if flags.catalog_columns else []
        self.details = read_details(data_of(facts), reading, wanted) if wanted else {}
        self.from_catalog = [self.add(name, "catalog") for name in wanted]
        self.from_input = {name: self.add(name, "input") for name in extras}

    def add(self, name: str, origin: str) -> str:
        """A name that is taken, such as the input's own product_id, gets a prefix."""
        while plain(name) in map(plain, self.header):
            name = f"{origin}_{name}"
        self.header.append(name)
        return name

    def row(self, item: Named, prediction: Prediction) -> Row:
        row: Row = {"image": item.name, "status": prediction.status, "note": prediction.note}
        row |= dict(zip(BOX, box_cells(item.picture.box), strict=True)) if item.picture.box else {}
        row |= {name: item.values[name] for name in self.place if name in item.values}
        for rank, match in enumerate(prediction.matches, 1):
            suffix = f"_{rank}" if rank > 1 else ""
            row |= {
                f"product_id{suffix}": match.product_id,
                f"name{suffix}": match.name,
                f"score{suffix}": round(match.score, 4),
            }
        if prediction.matches:
            best = prediction.matches[0]
            row |= {"gap": round(prediction.gap, 4), "matched_image": best.image.path}
            row |= dict(zip(self.from_catalog, self.details.get(best.product_id, []), strict=False))
        return row | {column: item.extras[name] for name, column in self.from_input.items()}
