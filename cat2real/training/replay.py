"""Spares the fast step's second forward pass its matrix products. A speed-up: skip it at first.

The first pass notes each linear layer's output. The second, which only has to build a graph for the
active images, takes their rows from those notes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

Notes = tuple[Tensor, ...]  # one image's output of each linear layer, in order


class OnLinear(TorchFunctionMode):
    """Within it, `instead` is called in the place of torch's `linear`."""

    def __init__(self, instead: Callable[..., Tensor]) -> None:
        self.instead = instead

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.instead if function is linear else function)(*args, **kwargs or {})


class KnownLinear(torch.autograd.Function):
    """A linear layer whose output is given."""

    @staticmethod
    def forward(context: Any, output: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (inputs, weight), rows = context.saved_tensors, gradient.flatten(0, -2)
        _, to_inputs, to_weight, to_bias = context.needs_input_grad
        return (
            None,
            gradient @ weight if to_inputs else None,
            rows.T @ inputs.flatten(0, -2) if to_weight else None,
            rows.sum(dim=0) if to_bias else None,
        )


def record(network: Callable[[Tensor], Tensor], hidden: Tensor) -> tuple[Tensor, list[Notes]]:
    outputs: list[Tensor] = []

    def noting(*args: Any) -> Tensor:
        outputs.append(linear(*args))
        return outputs[-1]

    with OnLinear(noting):
        vectors = network(hidden)
    return vectors, [tuple(output[i] for output in outputs) for i in range(len(hidden))]


def replay(network: Callable[[Tensor], Tensor], hidden: Tensor, notes: list[Notes]) -> Tensor:
    outputs = map(torch.stack, zip(*notes, strict=True))
    with OnLinear(lambda inputs, weight, bias=None: KnownLinear.apply(next(outputs), inputs, weight, bias)):
        return network(hidden)
