"""A Llama-style layer for decoding on a CPU, in a third of the operations.

With few rows, the small operations cost as much as the products. Here the norms' weights and LoRA
are folded into a snapshot with one product for queries, keys and values, and one for the gate.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from rlhf.models.attention import Kernel, Layout
from rlhf.models.patching import Forwards
from rlhf.models.products import Product, is_foldable, snapshot, write_folded

# The tests hold each of these to its own `generate`.
_LAYERS = {f"{name}DecoderLayer" for name in ("Llama", "Mistral", "Qwen2", "Qwen3")}


def fused_layers(model: nn.Module, dtype: torch.dtype) -> Forwards:
    if dtype != torch.float32 or next(model.parameters()).device.type != "cpu":
        return {}
    return {layer: _FusedLayer(layer) for layer in model.modules() if _is_fusable(layer)}


def _is_fusable(layer: Any) -> bool:
    kind = type(layer)
    if kind.__name__ not in _LAYERS or not kind.__module__.startswith("transformers.models."):
        return False
    parts = [layer, *layer.children(), *layer.self_attn.children(), *layer.mlp.children()]
    return layer.mlp.config.hidden_act == "silu" and all(
        "forward" not in vars(part)
        and not (part._forward_hooks or part._forward_pre_hooks)
        and (is_foldable(part) or type(part).__module__.startswith("transformers."))
        for part in parts
    )


def _product(layers: list[Any], norm: Any = None) -> Product:
    weight = torch.empty(sum(one.out_features for one in layers), layers[0].in_features)
    for layer, part in zip(layers, weight.split([one.out_features for one in layers]), strict=True):
        write_folded(layer, part)
    if norm is not None:
        weight *= norm.weight * weight.shape[1] ** 0.5
    bias = None if layers[0].bias is None else torch.cat([one.bias for one in layers])
    return snapshot(weight, bias, torch.float32)


class _FusedLayer:
    def __init__(self, layer: Any) -> None:
        attention, mlp, norm = layer.self_attn, layer.mlp, layer.input_layernorm
        self.projections = _product([attention.q_proj, attention.k_proj, attention.v_proj], norm)
        self.gate_and_up = _product([mlp.gate_proj, mlp.up_proj], layer.post_attention_layernorm)
        self.output, self.down = _product([attention.o_proj]), _product([mlp.down_proj])
        self.least_length = torch.tensor(norm.variance_epsilon * len(norm.weight)).sqrt()

        config, self.size = attention.config, attention.head_dim
        self.heads = [config.num_attention_heads, config.num_key_value_heads]
        self.norms = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
        self.signs = torch.tensor([-1.0, 1.0]).repeat_interleave(self.size // 2)
        is_mistral = type(layer).__name__.startswith("Mistral")
        window = getattr(config if is_mistral else attention, "sliding_window", None)
        self.kernel = Kernel(attention.layer_idx, attention.scaling, None, window)

    def __call__(
        self, hidden: Tensor, *, position_embeddings: Any, rlhf_layout: Layout, **_: Any
    ) -> Tensor:
        heads = self.projections(self._unit(hidden)).unflatten(-1, (-1, self.size)).transpose(1, 2)
        turning, value = heads.split_with_sizes([sum(self.heads), self.heads[1]], 1)
        if self.norms[0] is not None:
            parts: Any = zip(self.norms, turning.split_with_sizes(self.heads, 1), strict=True)
            turning = torch.cat([norm(part) for norm, part in parts], 1)
        cos, sin = (one[:, None] for one in position_embeddings)
        turned = (turning * cos).addcmul_(turning.roll(self.size // 2, -1), sin * self.signs)
        query, key = turned.split_with_sizes(self.heads, 1)
        attended = rlhf_layout.attend(self.kernel, query, key, value)
        hidden = self.output(attended.transpose(1, 2).flatten(2)).add_(hidden)
        gate, up = self.gate_and_up(self._unit(hidden)).chunk(2, -1)
        return self.down(silu(gate).mul_(up)).add_(hidden)

    def _unit(self, hidden: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
        return hidden / length.hypot_(self.least_length)
