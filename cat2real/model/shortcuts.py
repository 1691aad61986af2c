"""The top of two backbones, for less work. Each gives the vector and the gradient that transformers gives."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def class_token_through(block: Any, tokens: Tensor) -> Tensor:
    """DINOv2 pools its class token. In the last block, the other tokens only serve as keys and values."""
    attention, normed = block.attention, block.norm1(tokens)
    query, keys, values = (
        projected.unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
        for projected in (attention.q_proj(normed[:, :1]), attention.k_proj(normed), attention.v_proj(normed))
    )
    attended = scaled_dot_product_attention(query, keys, values).flatten(1)
    token = tokens[:, 0] + block.layer_scale1(attention.o_proj(attended))
    return token + block.layer_scale2(block.mlp(block.norm2(token)))


def pool_with_probe(head: Any, tokens: Tensor) -> Tensor:
    """SigLIP pools with one learnt probe. Project the probe and the result, not every token."""
    attention = head.attention
    heads, width = attention.num_heads, attention.head_dim
    to_query, to_key, to_value = attention.in_proj_weight.view(3, heads, width, -1)
    query_bias, _, value_bias = attention.in_proj_bias.view(3, heads, width)
    query = (to_query @ head.probe[0, 0] + query_bias) / width**0.5
    weights = (tokens @ torch.einsum("hw,hwd->dh", query, to_key)).mT.softmax(dim=-1)
    values = torch.einsum("bhd,hwd->bhw", weights @ tokens, to_value) + value_bias
    pooled = attention.out_proj(values.flatten(1))
    return pooled + head.mlp(head.layernorm(pooled))
