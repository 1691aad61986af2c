"""The second paper's Figure 4."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cat2real.data.writing import whole_file
from cat2real.errors import UserError, import_extra


def umap_figure(
    path: Path, vectors: np.ndarray, labels: np.ndarray, predicted: np.ndarray, names: Sequence[str]
) -> None:
    """The photos of the eight largest classes, coloured by true class and by the prompts' answer."""
    umap, figures = import_extra("umap", "plots"), import_extra("matplotlib.figure", "plots")
    classes, counts = np.unique(labels[labels >= 0], return_counts=True)
    classes = classes[np.argsort(-counts, kind="stable")[:8]]
    shown = np.isin(labels, classes)
    if shown.sum() < 5:
        raise UserError("--umap needs at least five test photos")
    points = umap.UMAP(
        n_neighbors=min(15, shown.sum() - 1),
        metric="cosine",
        min_dist=0.6,
        random_state=0,
        n_jobs=1,
        compatibility_layout=True,
    ).fit_transform(vectors[shown])
    figure = figures.Figure(figsize=(11, 5.6), layout="constrained")
    panels = {"Images: the true class": labels[shown], "Prompts: the predicted class": predicted[shown]}
    for axes, (title, colouring) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for colour, label in zip((0, 1, 2, 3, 4, 5, 6, 9), classes, strict=False):
            own = points[colouring == label]
            axes.scatter(*own.T, s=12, color=f"C{colour}", alpha=0.7, label=names[label].replace("$", r"\$"))
            if len(own):  # a mean of the map's points could fall between a class's islands
                members = vectors[shown][colouring == label]
                centre = own[(members @ members.mean(axis=0)).argmax()]
                axes.scatter(*centre, s=260, marker="*", color=f"C{colour}", edgecolor="black", zorder=3)
        axes.scatter(*points[~np.isin(colouring, classes)].T, s=14, marker="x", color="grey", label="another class")
        axes.set(title=title, xticks=[], yticks=[])
    figure.legend(
        *axes.get_legend_handles_labels(),
        loc="outside lower center",
        ncols=3,
        frameon=False,
        markerscale=2,
        title="A star is the photo nearest to its class's centroid",
    )
    with whole_file(path) as scratch:
        figure.savefig(scratch, dpi=100, format=path.suffix[1:] or "png")
