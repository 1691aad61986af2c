"""One stage's run: its settings, model and data, and whether it has been made before."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator

import ranks
from cache import Embedder
from checkpoints import Record, load_checkpoint, read_file
from checks import Data, leakage, load_data
from cli import UserError, note
from common import View, passes_filter
from correction import FEWEST_CROPS, FEWEST_PRODUCTS, draw_bank, fit_correction
from encoder import fingerprint, load_backbone
from images import Picture
from inputs import Catalog
from settings import Settings, resolve
from sheets import read_ids

VALIDATION_IMAGES = 20_000  # about the paper's evaluation catalog
SCENES = 4  # of each product, for a correction without crops


class Run:
    def __init__(self, stage: int, args: argparse.Namespace) -> None:
        self.stage, self.args = stage, args
        self.out: Path = args.out or (args.ckpt.parent if stage > 1 else Path())
        self.result, self.unfinished = self.out / f"enc{stage}.pt", self.out / f"resume{stage}.pt"
        self.parent: Record = {}
        if args.ckpt:
            self.encoder, self.parent = load_checkpoint(args.ckpt, getattr(args, "size", None))
        elif not args.data:
            raise UserError("give the data folder with --data")
        self.settings = settings = resolve(args, self.parent.get("settings", {}))
        if self.parent and settings.backbone != self.parent["settings"]["backbone"]:
            raise UserError(f"{args.ckpt} holds {self.parent['settings']['backbone']}: drop --backbone")
        if not self.parent:
            self.encoder = load_backbone(settings.backbone, settings.size)

        self.root = Path(args.data or self.parent["data"]).resolve()
        self.columns = args.columns or self.parent.get("columns")
        data = load_data(self.root, self.columns)
        self.excluded = set(self.parent.get("excluded", []))
        if path := args.exclude_products:
            beside_data = not path.exists() and (self.root / path).exists()
            self.excluded = read_ids(self.root / path if beside_data else path, data.catalog.ids, self.columns)
        self.choose_data(data, self.excluded | other_categories(data.catalog, settings))
        self.kept = np.ones(len(self.crops), bool)  # by the filter
        self.best_scores = np.zeros(len(self.crops))

        if not self.crops and settings.head == "attention+middle":
            note("no training crops, so no middle head: it learns too little from generated images")
            self.settings = settings = replace(settings, head="attention")
        self.encoder.unfreeze(settings.train_blocks, settings.head)
        self.encoder.correction = None  # it is fitted anew after stage 3
        self.embedder = Embedder(self.encoder, args.cache_gb, args.workers)

        self.data_fingerprint = describe(self.catalog.images, self.crops)
        recipe = [
            stage,
            asdict(settings),
            self.data_fingerprint,
            self.catalog.categories,
            describe(self.gallery.images, self.val),
        ]
        self.identity = fingerprint([], [self.encoder.fingerprint(), recipe])
        self.finished = self.earlier(self.result, "checkpoint") is not None
        self.saved_state = self.earlier(self.unfinished, "resume file")

    def choose_data(self, data: Data, excluded: set[str]) -> None:
        """What to train on, and what to validate on."""
        train = [crop for crop in data.crops["train"] if crop.product not in excluded]
        self.skipped = [crop for crop in train if crop.problem]
        for kind, bad, total in (
            ("training crops", len(self.skipped), len(train)),
            ("catalog images", len(data.lost), len(data.lost) + len(data.catalog.images)),
        ):
            if bad > 0.05 * total:
                raise UserError(f"{bad} of {total} {kind} cannot be used, which is over 5%: fix the rows listed above")
            if bad:
                note(f"skipping {bad} of {total} {kind}")
        if leaked := leakage(data, "test"):
            note(f"leakage: {len(leaked)} test crops are also training or catalog photos, such as {leaked[0].path}")
        self.catalog = data.catalog.keep(lambda image: image.product not in excluded)
        if len(self.catalog.ids) < 2:
            raise UserError("training needs at least two products with a usable catalog image")
        self.crops = [crop for crop in train if not crop.problem]
        self.queries = self.crops + [self.catalog.images[i] for i in self.catalog.primary]
        self.labels = self.catalog.labels(self.queries)
        # An excluded product that will be tested has no say in the choice of weights either.
        barred = excluded & {crop.product for crop in data.crops["test"]}
        self.val = [crop for crop in data.crops["val"] if not crop.problem and crop.product not in barred]
        share = VALIDATION_IMAGES / len(data.catalog.images)
        drawn = np.random.default_rng(0).random(len(data.catalog.ids)) < share
        searched = {p for p, yes in zip(data.catalog.ids, drawn, strict=True) if yes} - barred
        searched |= {crop.product for crop in self.val}
        self.gallery = data.catalog.keep(lambda image: image.product in searched)

    def filter_crops(self, best_scores: np.ndarray) -> None:
        self.best_scores = best_scores
        self.kept = passes_filter(best_scores, self.settings.threshold, self.settings.drop_share)
        note(f"the filter drops {(~self.kept).sum()} of {len(self.crops)} crops")

    def epoch_queries(self, rng: Generator) -> np.ndarray:
        """An epoch's places in `queries`, shuffled: each crop that is kept, and primary images."""
        crops, products, share = np.flatnonzero(self.kept), len(self.catalog.ids), self.settings.catalog_share
        if not len(crops) and not share:
            raise UserError("there are no training crops, so --catalog-share must be above 0")
        count = round(len(crops) * share / (1 - share)) if len(crops) else max(products, 1024)
        without_crops = np.setdiff1d(np.arange(products), self.labels[crops]) if share else crops[:0]
        rest = np.resize(rng.permutation(products), max(0, count - len(without_crops)))
        return rng.permutation(np.concatenate([crops, len(self.crops) + without_crops, len(self.crops) + rest]))

    def embed(self, pictures: Sequence[Picture], label: str) -> torch.Tensor:
        """Each process embeds a share, and all get the whole."""
        parts = ranks.gather(self.embedder.embed(ranks.my_share(pictures), label))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def correct(self) -> None:
        """Fit the correction to the weights as they are now. With no crops at all, scenes stand in for them."""
        rows = np.flatnonzero(self.kept)
        if stand_ins := not self.crops and self.settings.catalog_queries == "scenes":
            rows = np.arange(len(self.queries)).repeat(SCENES)
        rows = rows[draw_bank(self.labels[rows])]
        products = np.unique(self.labels[rows])
        if len(products) < FEWEST_PRODUCTS or len(rows) < FEWEST_CROPS:
            note(f"no correction for new products: it needs {FEWEST_CROPS} crops of {FEWEST_PRODUCTS} products")
            return
        if stand_ins:
            scenes = (View(self.queries[row], 1 + i % SCENES, scene=True) for i, row in enumerate(rows))
            with torch.no_grad():
                crops = torch.cat([self.encoder.upper(hidden).cpu() for hidden in self.embedder.lower(scenes)])
        else:
            crops = self.embed([self.crops[i] for i in rows], "correction")
        images = self.embed([self.catalog.images[i] for p in products for i in self.catalog.views(p)], "correction")
        correction = fit_correction(crops, self.labels[rows], images, self.settings.crowding)
        self.encoder.correction = correction.to(self.encoder.device)

    def earlier(self, path: Path, kind: str) -> Record | None:
        """What this same run left at `path`. Another run's file stops us, unless it is to be replaced."""
        if not path.exists():
            return None
        try:
            if (content := read_file(path, kind)).get("run") == self.identity:
                return content
            old = content.get("settings", {})
            changed = [
                f"--{k.replace('_', '-')} {old[k]}" for k, v in asdict(self.settings).items() if old.get(k, v) != v
            ]
            reason = f"{path} is from a different run, with {', '.join(changed) or 'other data or starting weights'}"
        except UserError as error:
            reason = str(error)
        if not self.args.overwrite:
            raise UserError(f"{reason}. Choose another --out, or pass --overwrite")
        return None


def describe(*lists: Sequence[Picture]) -> str:
    """A fingerprint of content, boxes and labels, in order; not of where the files lie."""
    return fingerprint([], [[(p.digest, p.box, p.product, p.row) for p in pictures] for pictures in lists])


def other_categories(catalog: Catalog, settings: Settings) -> set[str]:
    """Table 2: the products outside the first `categories` of a seeded order, so that subsets nest."""
    if settings.categories is None:
        return set()
    names = sorted(set(catalog.categories.values()))
    if settings.categories > len(names):
        raise UserError(f"--categories {settings.categories}: the catalog has {len(names)} categories")
    chosen = set(np.random.default_rng(settings.seed).permutation(names)[: settings.categories])
    return {product for product in catalog.ids if catalog.categories.get(product) not in chosen}
