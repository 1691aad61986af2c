"""A frozen transformer block in 8-bit integers, as one graph that OpenVINO compiles. A speed-up: skip it at first.

A few channels of a transformer are hundreds of times larger than the rest, and plain rounding would erase the
others. So a layer's input is centred, its channels are evened out and rotated into each other, and the weights undo
all three. Each token is rounded on a scale of its own, so an image's vector does not depend on the rest of its batch.
"""

import math
import sys
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from cat2real.errors import UserError, import_extra

MIXED = 32  # channels that are rotated into each other, which spreads an outlier over all of them
LARGEST_WEIGHT = 63  # AVX2 adds two products of 8 bits in 16, so the weights can have only 7
Node = Any  # of OpenVINO's graph. Tokens go through it as [tokens of one image, channels]


@cache
def openvino() -> Any:
    """With its reports to its maker switched off."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import_extra("openvino.opset13", "fast")
    return sys.modules["openvino"]


class Int8Block(nn.Module):
    """It takes the place of transformers' block. The images run side by side, each within one core's cache."""

    def __init__(self, compiled: Any) -> None:
        super().__init__()
        self.compiled = compiled

    def forward(self, tokens: Tensor, attention_mask: None = None, position_embeddings: Any = ()) -> Tensor:
        inputs = tokens.detach().float().contiguous().numpy()
        # The class token and the registers come first, and are not rotated.
        angles = [
            pad(part, (0, 0, tokens.shape[1] - len(part), 0), value=fill).numpy()
            for part, fill in zip(position_embeddings, (1, 0), strict=False)
        ]
        outputs, requests = np.empty_like(inputs), [self.compiled.create_infer_request() for _ in inputs]
        for request, image, output in zip(requests, inputs, outputs, strict=True):
            request.set_output_tensor(openvino().Tensor(output, shared_memory=True))
            request.start_async([image, *angles], share_inputs=True)
        for request in requests:
            request.wait()
        return torch.from_numpy(outputs)


class Shape(NamedTuple):
    tokens: int  # of an image
    heads: int
    is_rotary: bool


@cache
def core() -> Any:
    return openvino().Core()


def settings() -> dict[str, Any]:
    """As many threads as torch has. Each takes one image at a time."""
    threads = torch.get_num_threads()
    return {
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": str(threads),
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }


def compile_block(block: Any, seen: dict[nn.Module, Tensor], shape: Shape, background: Tensor | None) -> Int8Block:
    """`seen` is what each linear layer was given for a few pictures. For `background`, see pruning.py."""
    return Int8Block(core().compile_model(block_graph(block, seen, shape, background), "CPU", settings()))


def packed(block: Int8Block) -> np.ndarray:
    return np.frombuffer(block.compiled.export_model().getbuffer(), np.uint8)


def unpacked(content: np.ndarray) -> Int8Block:
    return Int8Block(core().import_model(content.tobytes(), "CPU", settings()))


def block_graph(block: Any, seen: dict[nn.Module, Tensor], shape: Shape, background: Tensor | None) -> Any:
    op = openvino().opset13
    parts = {name.rpartition(".")[2]: part for name, part in block.named_modules()}
    first_norm, second_norm = (part for part in block.children() if isinstance(part, nn.LayerNorm))
    *widening, narrowing = (part for part in block.mlp.children() if isinstance(part, nn.Linear))
    (activation,) = (part for part in block.mlp.children() if not isinstance(part, nn.Linear))
    gains = [parts[name].lambda1 if name in parts else None for name in ("layer_scale1", "layer_scale2")]
    width = narrowing.out_features
    inputs = [op.parameter([shape.tokens, width], np.float32)]
    inputs += [op.parameter([shape.tokens, width // shape.heads], np.float32) for _ in range(2 * shape.is_rotary)]
    tokens, *angles = inputs

    query, keys, values = (
        op.transpose(op.reshape(part, [1, -1, shape.heads, width // shape.heads], False), [0, 2, 1, 3])
        for part in linear(normed(tokens, first_norm), [parts[f"{name}_proj"] for name in "qkv"], seen)
    )
    if angles:
        query, keys = rotated(query, *angles), rotated(keys, *angles)
    if background is not None:
        keys, values = op.concat([keys, constant(background[:1])], 2), op.concat([values, constant(background[1:])], 2)
    attended = op.transpose(op.scaled_dot_product_attention(query, keys, values), [0, 2, 1, 3])
    out = parts.get("o_proj") or parts["out_proj"]
    tokens = op.add(tokens, *linear(op.reshape(attended, [-1, width], False), [out], seen, gains[0]))

    wide, *gated = linear(normed(tokens, second_norm), widening, seen)
    wide = op.multiply(activated(wide, activation), *gated) if gated else activated(wide, activation)
    return openvino().Model([op.add(tokens, *linear(wide, [narrowing], seen, gains[1]))], inputs)


def constant(values: Tensor | float) -> Node:
    return openvino().opset13.constant(torch.as_tensor(values).detach().contiguous().numpy())


def normed(tokens: Node, norm: nn.LayerNorm) -> Node:
    op = openvino().opset13
    standard = op.mvn(tokens, op.constant(np.array([1])), True, norm.eps, "inside_sqrt")
    return op.add(op.multiply(standard, constant(norm.weight[None])), constant(norm.bias[None]))


def activated(tokens: Node, activation: nn.Module) -> Node:
    op, name = openvino().opset13, type(activation).__name__
    if name.startswith(("SiLU", "QuickGELU")):
        return op.swish(tokens, constant(1.0 if name.startswith("SiLU") else 1.702))
    if "GELU" not in name:
        raise UserError(f"int8 does not know the activation {name}: pass --arithmetic fp32")
    return op.gelu(tokens, "erf")  # its approximations are no faster, and differ by less than we round


def rotated(tokens: Node, cos: Node, sin: Node) -> Node:
    """DINOv3's rotary position embedding."""
    op = openvino().opset13
    first, second = op.split(tokens, 3, 2).outputs()
    return op.add(op.multiply(tokens, cos), op.multiply(op.concat([op.negative(second), first], 3), sin))


def linear(tokens: Node, layers: list[Any], seen: dict[nn.Module, Tensor], gain: Tensor | None = None) -> list[Node]:
    """The outputs of layers that share one input, each times `gain`."""
    op, inputs = openvino().opset13, seen[layers[0]].flatten(0, -2)
    width, centre = inputs.shape[1], inputs.median(dim=0).values
    spread = normalize(inputs - centre).norm(dim=0)
    importance = torch.cat([layer.weight for layer in layers]).norm(dim=0)
    evening = ((spread + 0.3 * spread.mean() + 1e-8) / (importance + 1e-8)).sqrt()
    rotation = hadamard(math.gcd(MIXED, width))

    tokens = op.add(op.multiply(tokens, constant(1 / evening[None])), constant(-centre[None] / evening))
    tokens = op.matmul(op.reshape(tokens, [-1, len(rotation)], False), constant(rotation), False, False)
    tokens = op.reshape(tokens, [-1, width], False)
    largest = op.maximum(op.reduce_max(op.abs(tokens), [1], True), constant(1e-12))
    tokens, low, high = op.divide(tokens, largest), constant(-128 / 127), constant(1.0)
    # On AVX2, OpenVINO's 8-bit convolution is twice as fast as its 8-bit matrix product.
    grid = op.transpose(op.reshape(tokens, [1, 1, -1, width], False), [0, 3, 1, 2])
    rounded = op.fake_quantize(grid, low, high, low, high, 256)

    outputs = []
    for layer in layers:
        weight, bias = layer.weight, layer.weight @ centre + (0 if layer.bias is None else layer.bias)
        if gain is not None:
            weight, bias = weight * gain[:, None], bias * gain
        weight = ((weight * evening).view(-1, len(rotation)) @ rotation).view(-1, width, 1, 1)
        steps = weight.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / LARGEST_WEIGHT
        weights = op.multiply(op.convert(constant((weight / steps).round().to(torch.int8)), "f32"), constant(steps))
        products = op.convolution(rounded, weights, [1, 1], [0, 0], [0, 0], [1, 1])
        products = op.reshape(op.transpose(products, [0, 2, 3, 1]), [-1, len(weight)], False)
        outputs.append(op.add(op.multiply(products, largest), constant(bias[None])))
    return outputs


def hadamard(size: int) -> Tensor:
    """The rotation in which every output takes an equal share of every input. `size` is a power of 2."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / size**0.5
