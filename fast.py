"""The plain step's gradient for less work. A speed-up: skip it at first.

A triplet that meets the margin has no gradient, and most do. So embed everything without keeping a
graph, take the loss's gradient with respect to the vectors, and run the trainable part again, with
a graph, only for the images where that is not zero. The frozen part runs once.
"""

from collections.abc import Sequence
from itertools import chain, groupby

import torch
from torch import Tensor

from cache import Embedder
from common import Triplet, View
from replay import Notes, record, replay
from settings import Settings
from steps import TOTALS, distinct_views, readable, summed_loss
from streams import batches

# With a share a of its images active, the trainable part costs at most 1 + 3a forward passes here (less
# with replay.py) and 3 in the plain step. They meet at 2/3 of the images: a little over half of the triplets.
WORTHWHILE = 0.55
NOTES_BYTES = 1 << 30  # for replay.py; on a GPU, memory is worth more than the time it would save


def fast_step(embedder: Embedder, triplets: Sequence[Triplet], settings: Settings) -> Tensor:
    """A drop-in for steps.plain_step."""
    if not triplets:
        return torch.zeros(len(TOTALS))
    upper, device, views = embedder.encoder.upper, embedder.encoder.device, distinct_views(triplets)
    vector = dict(embedder.current)  # stage 3 has just embedded some of the views
    hidden: dict[View, Tensor] = {}
    notes: dict[View, Notes] = {}
    new, room = [view for view in views if view not in vector], NOTES_BYTES if device.type == "cpu" else 0
    with torch.no_grad():
        for part, rows in zip(batches(new, embedder.chunk), embedder.lower(new), strict=True):
            outputs, noted = record(upper, rows) if room > 0 else (upper(rows), [])
            room -= sum(output.nbytes for image in noted for output in image)
            hidden.update(zip(part, rows, strict=True))
            vector.update(zip(part, outputs, strict=True))
            notes.update(zip(part, noted, strict=False))
    vectors = torch.stack([vector[view].to(device) for view in views]).requires_grad_()
    loss, totals = summed_loss(readable(triplets, embedder), views, vectors, settings)
    (gradients,) = torch.autograd.grad(loss, vectors)

    active = {views[i]: gradients[i] for i in gradients.any(dim=1).nonzero().flatten().tolist()}
    lacking = [view for view in active if view not in hidden]
    hidden.update(zip(lacking, chain.from_iterable(embedder.lower(lacking)), strict=True))
    for is_noted, group in groupby(sorted(active, key=notes.__contains__), notes.__contains__):
        for part in batches(group, min(embedder.chunk, 3 * settings.batch)):  # at most a plain mini-batch's memory
            rows = torch.stack([hidden[view] for view in part])
            outputs = replay(upper, rows, [notes[view] for view in part]) if is_noted else upper(rows)
            outputs.backward(torch.stack([active[view] for view in part]))
    return totals
