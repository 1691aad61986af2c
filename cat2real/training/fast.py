"""The plain backward pass's gradient for less work. A speed-up: skip it at first.

A triplet that meets the margin has no gradient, and most do. So embed everything without keeping a
graph, take the loss's gradient with respect to the vectors, and run the trainable half again, with
a graph, only for the images where that is not zero. The frozen half runs once.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cat2real.streams import batches
from cat2real.training.feeder import Feeder
from cat2real.training.replay import Notes, record, replay

# With a share a of its images active, the trainable half costs at most 1 + 3a forward passes here (less
# with replay.py) and 3 in the plain way. They meet at 2/3 of the images: a little over half of the triplets.
WORTHWHILE = 0.55
NOTES_BYTES = 1 << 30  # for replay.py; on a GPU, memory is worth more than the time it would save


class FirstPass(NamedTuple):
    vector: dict[Any, Tensor]
    hidden: dict[Any, Tensor]  # the frozen half's output
    notes: dict[Any, Notes]


def fast_backward(
    feeder: Feeder, inputs: list[Any], known: dict[Any, Tensor], loss_of: Callable[[Tensor], Tensor], most: int
) -> None:
    """`loss_of` takes the inputs' vectors, of which some are `known`. At most `most` images have a graph at a time."""
    first = first_pass(feeder, [item for item in inputs if item not in known])
    device = feeder.embedder.encoder.device
    if known:  # they go to the device in one copy
        first.vector.update(zip(known, torch.stack(list(known.values())).to(device), strict=True))
    vectors = torch.stack([first.vector[item] for item in inputs])
    (gradients,) = torch.autograd.grad(loss_of(vectors.requires_grad_()).sum(), vectors)
    active = {inputs[i]: gradients[i] for i in gradients.any(dim=1).nonzero().flatten().tolist()}

    for chunk, hidden in feeder.lower([item for item in active if item in known]):
        first.hidden.update(zip(chunk, hidden, strict=True))
    for has_notes in (False, True):
        for chunk in batches((item for item in active if (item in first.notes) == has_notes), min(feeder.chunk, most)):
            hidden = torch.stack([first.hidden[item] for item in chunk])
            notes = [first.notes[item] for item in chunk if has_notes]
            outputs = replay(feeder.upper, hidden, notes) if has_notes else feeder.upper(hidden)
            outputs.backward(torch.stack([active[item] for item in chunk]))


@torch.no_grad()
def first_pass(feeder: Feeder, inputs: Sequence[Any]) -> FirstPass:
    first = FirstPass({}, {}, {})
    room = NOTES_BYTES if feeder.embedder.encoder.device.type == "cpu" else 0
    for chunk, hidden in feeder.lower(inputs):
        vectors, notes = record(feeder.upper, hidden) if room > 0 else (feeder.upper(hidden), [])
        room -= sum(output.nbytes for image in notes for output in image)
        first.vector.update(zip(chunk, vectors, strict=True))
        first.hidden.update(zip(chunk, hidden, strict=True))
        first.notes.update(zip(chunk, notes, strict=False))
    return first
