"""Our attention function. A call that carries a layout is answered by that layout.

Every other call goes to the model's ordinary attention, so the function is installed once and
the model still works with `generate`.
"""

import sys
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

_PREFIX = "rlhf_"
_UNSUPPORTED_INPUTS = ("s_aux", "position_bias", "alibi")


@dataclass
class Kernel:
    """One layer's way of turning queries, keys and values into an output."""

    layer: int
    scaling: float | None
    softcap: float | None
    window: int | None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        """`bias` is added to the scores; None means causal."""
        repeats = query.shape[1] // key.shape[1]
        # Off the CPU, grouped heads together with a mask would select the slowest kernel.
        if repeats > 1 and (self.softcap or (bias is not None and query.device.type != "cpu")):
            key, value = (one.repeat_interleave(repeats, dim=1) for one in (key, value))
        if not self.softcap:
            return scaled_dot_product_attention(
                query, key, value, bias, is_causal=bias is None, scale=self.scaling, enable_gqa=True
            )
        scores = query @ key.mT
        if bias is None:
            bias = torch.full_like(scores[0, 0], -torch.inf).triu(1)
        return self.weights(scores, query, bias) @ value

    def weights(self, products: Tensor, query: Tensor, bias: Tensor) -> Tensor:
        """From the products of queries and keys to each key's share."""
        scores = products * (self.scaling or query.shape[-1] ** -0.5)
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        return (scores + bias).softmax(-1, dtype=torch.float32).to(query.dtype)


class Layout(Protocol):
    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All [batch, heads, tokens, size]."""


def as_bias(visible: Tensor, like: Tensor) -> Tensor:
    return torch.where(visible.to(like.device), 0.0, -torch.inf).to(like.dtype)


def run_with_layout(
    body: nn.Module, ids: Tensor, positions: Tensor, layout: Layout, **options: Any
) -> Any:
    return body(
        input_ids=ids,
        position_ids=positions,
        # A 4D mask is passed through untouched, which saves the model from building its own.
        attention_mask=torch.zeros(1, 1, 1, 1, device=ids.device),
        use_cache=False,
        rlhf_layout=layout,
        **options,
    )


def _attention(
    ordinary: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    rlhf_layout: Layout | None = None,
    **options: Any,
) -> Any:
    if rlhf_layout is None:
        if ordinary == "sdpa":
            return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
        eager = sys.modules[type(module).__module__].eager_attention_forward
        return eager(module, query, key, value, attention_mask, **options)
    for name in _UNSUPPORTED_INPUTS:
        if options.get(name) is not None:
            raise NotImplementedError(f"its attention takes {name}")
    kernel = Kernel(
        getattr(module, "layer_idx", id(module)),
        *map(options.get, ("scaling", "softcap", "sliding_window")),
    )
    # Under autocast, rotary embeddings leave queries and keys in float32.
    output = rlhf_layout.attend(kernel, query.to(value.dtype), key.to(value.dtype), value)
    return output.transpose(1, 2).contiguous(), None


for _ordinary, _mask in (("sdpa", sdpa_mask), ("eager", eager_mask)):
    AttentionInterface.register(_PREFIX + _ordinary, partial(_attention, _ordinary))
    AttentionMaskInterface.register(_PREFIX + _ordinary, _mask)


def install(model: Any) -> None:
    ordinary = "eager" if model.config._attn_implementation.endswith("eager") else "sdpa"
    model.set_attn_implementation(_PREFIX + ordinary)
