"""A linear layer in 8-bit integers, which an x86 processor multiplies twice as fast. A speed-up: skip it at first.

A few channels of a transformer are hundreds of times larger than the rest, and plain rounding would erase the
others. So the input is centred, its channels are evened out and mixed, and the weights undo all three.
Each token is rounded on a scale of its own, so an image's vector does not depend on the rest of its batch.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

MIXED = 32  # channels that are rotated into each other, which spreads an outlier over all of them
LARGEST_WEIGHT = 63  # AVX2 adds two products of 8 bits in 16, so the weights can have only 7
LARGEST_INPUT, ZERO = 127, 128


class Int8Linear(nn.Module):
    """`seen` is what the layer was given for a few pictures."""

    def __init__(self, layer: nn.Linear, seen: Tensor) -> None:
        super().__init__()
        seen, weight = seen.flatten(0, -2), layer.weight.detach()
        centre = seen.median(dim=0).values
        spread = normalize(seen - centre).norm(dim=0)
        evening = ((spread + 0.3 * spread.mean() + 1e-8) / (weight.norm(dim=0) + 1e-8)).sqrt()
        self.factor, self.offset = 1 / evening, -centre / evening
        self.bias = weight @ centre + (0 if layer.bias is None else layer.bias.detach())
        self.rotation = hadamard(math.gcd(MIXED, layer.in_features))

        weight = self.mixed(weight * evening)
        self.scales = weight.abs().amax(dim=1).clamp(min=1e-12) / LARGEST_WEIGHT
        self.zeros = torch.zeros(len(weight), dtype=torch.long)
        self.packed = torch.ops.onednn.qlinear_prepack((weight / self.scales[:, None]).round().to(torch.int8), None)

    def mixed(self, rows: Tensor) -> Tensor:
        return (rows.reshape(-1, len(self.rotation)) @ self.rotation).view(rows.shape)

    def forward(self, inputs: Tensor) -> Tensor:
        tokens = self.mixed(torch.addcmul(self.offset, inputs.flatten(0, -2), self.factor))
        largest = torch.maximum(tokens.amax(dim=1, keepdim=True), -tokens.amin(dim=1, keepdim=True))
        step = largest.clamp(min=1e-12) / LARGEST_INPUT
        rounded = tokens.mul_(1 / step).add_(ZERO + 0.5).to(torch.uint8)
        products = torch.ops.onednn.qlinear_pointwise(
            rounded, 1.0, ZERO, self.packed, self.scales, self.zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(self.bias, products, step, out=products).view(*inputs.shape[:-1], -1)


def hadamard(size: int) -> Tensor:
    """The rotation in which every output takes an equal share of every input. `size` is a power of 2."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / size**0.5
