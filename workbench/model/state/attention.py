"""A drop-in for `nn.MultiheadAttention` whose heads need not add up to the model's width."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class SlimMultiheadAttention(nn.MultiheadAttention):
    """`nn.MultiheadAttention` with the same parameter names and call, where `num_heads * head_dim` is free.

    `slim` turns PyTorch's layer into this one when, and only when, a cut leaves it with sizes that it cannot hold.
    """

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        batched = query.ndim == 3
        if not batched:
            query, key, value = query[None], key[None], value[None]
        elif not self.batch_first:
            query, key, value = query.transpose(0, 1), key.transpose(0, 1), value.transpose(0, 1)
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is only a hint about attn_mask, so pass that mask too.")
        q_bhld, k_bhsd, v_bhsd = _project(self, query, key, value)
        mask = _additive_mask(attn_mask, key_padding_mask, q_bhld, k_bhsd.shape[2] - key.shape[1])
        dropout = self.dropout if self.training else 0.0
        scale = 1 / math.sqrt(self.head_dim)
        weights = None
        if need_weights:
            scores = (q_bhld * scale) @ k_bhsd.transpose(2, 3)
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            mixed = weights @ v_bhsd
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            mixed = F.scaled_dot_product_attention(q_bhld, k_bhsd, v_bhsd, mask, dropout)
        # PyTorch's layer lays its result out with the sequence first, and callers may view() it.
        output = F.linear(mixed.permute(2, 0, 1, 3).flatten(2), self.out_proj.weight, self.out_proj.bias)
        if not batched:
            return output[:, 0], None if weights is None else weights[0]
        return output.transpose(0, 1) if self.batch_first else output, weights


def _project(layer: nn.MultiheadAttention, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    if layer.in_proj_weight is None:
        matrices = [layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight]
    else:
        matrices = list(layer.in_proj_weight.chunk(3))
    biases = [None] * 3 if layer.in_proj_bias is None else layer.in_proj_bias.chunk(3)
    extras = (None, layer.bias_k, layer.bias_v)
    projected = []
    for position, source in enumerate((query, key, value)):
        tokens = F.linear(source, matrices[position], biases[position])
        if (extra := extras[position]) is not None:
            tokens = torch.cat([tokens, extra.expand(len(tokens), -1, -1)], 1)
        if position and layer.add_zero_attn:
            tokens = F.pad(tokens, (0, 0, 0, 1))
        projected.append(tokens.unflatten(2, (-1, layer.head_dim)).transpose(1, 2))
    return projected


def _additive_mask(pairs: Tensor | None, padding: Tensor | None, q_bhld: Tensor, extra_keys: int) -> Tensor | None:
    batch, heads = q_bhld.shape[:2]
    if pairs is not None and pairs.ndim == 3:
        pairs = pairs.unflatten(0, (batch, heads))
    if padding is not None:
        padding = padding.reshape(batch, 1, 1, -1)
    total = None
    for mask in (pairs, padding):
        if mask is not None:
            if mask.dtype == torch.bool:
                mask = torch.zeros_like(mask, dtype=q_bhld.dtype).masked_fill(mask, -math.inf)
            total = mask if total is None else total + mask
    return F.pad(total, (0, extra_keys)) if total is not None and extra_keys else total
