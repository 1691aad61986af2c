"""The three stages by hand, with nothing but common.py and the stage files. It can be pasted into Jupyter.

Run it in the folder that holds common.py. The pictures are shown in Jupyter, and saved in any case.

    python prepare.py demo && python examples/by_hand.py
"""

import builtins
import os
import sys
from functools import partial

import numpy as np
from PIL import Image

sys.path.insert(0, "")  # common.py and the stage files are in the working folder
import common
import stage1
import stage2
import stage3

DATA, BACKBONE = os.getenv("DATA", "data/demo"), os.getenv("BACKBONE", "facebook/dinov2-small")
data, test = common.read_dataset(DATA, "train"), common.read_dataset(DATA, "test")
recipe = common.Recipe(batch=16, base_rate=8e-4, epochs=1)
encoder = common.Encoder(BACKBONE, size=112)
common.freeze_lower_half(encoder)


def show(name: str, caption: str, inputs: list[common.Input]) -> None:
    strip = Image.fromarray(np.hstack([np.array(common.render(item, 160)) for item in inputs]))
    strip.save(f"{name}.png")
    print(f"{name}.png: {caption}")
    getattr(builtins, "display", id)(strip)  # Jupyter provides `display`


def score(name: str) -> None:
    ranking = common.rank_products(encoder.embed(test.crops), encoder.embed(test.images), test.owner)  # Eq. 1
    hits = ranking.products == test.labels[: len(test.crops), None]
    print(f"{name}: top-1 {hits[:, 0].mean():.1%}, top-5 {hits.any(axis=1).mean():.1%}")


score("frozen")

# Stage 1: negatives come from the same category.
sample = partial(stage1.sample, data, recipe)
triplet = common.make_triplets(data, sample(np.random.default_rng(0)), recipe, stage=1, step=0)[0]
show("triplet", "query, positive, negative", [triplet.query, triplet.positive, *triplet.negatives])
losses = [update.loss for update in common.train(encoder, data, recipe, 1, sample)]
score(f"stage 1 (loss {losses[0]:.3f} to {losses[-1]:.3f})")

# What it leaves for stage 2: PS between products, and IS between a crop and its product's images.
similar = common.similarities(data, encoder.embed, recipe)
products = [common.Input(data.images[data.primary[p]]) for p in (0, *similar.neighbors[0])]
show("ps", f"a product, and its neighbours at {similar.neighbor_scores[0].round(2)}", products)
views = [common.Input(data.images[i]) for i in data.views(data.labels[0])]
show("is", f"a crop, and its product's images at {similar.scores[0].round(2)}", [common.Input(data.crops[0]), *views])

# Stages 2 and 3: filter the crops, and draw negatives from PS. Stage 3 also chooses views as it goes.
for number, stage, choose in ((2, stage2, None), (3, stage3, partial(stage3.nearest_views, data, encoder.embed))):
    similar = common.similarities(data, encoder.embed, recipe)
    kept = common.passes_filter(similar.scores.max(axis=1), recipe.threshold, recipe.drop_share)
    sample = partial(stage.sample, data, recipe, similar, kept)
    losses = [update.loss for update in common.train(encoder, data, recipe, number, sample, choose)]
    score(f"stage {number} (loss {losses[0]:.3f} to {losses[-1]:.3f})")
