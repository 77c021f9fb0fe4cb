"""Faster ways to apply linear layers. None of them writes to the model's weights."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear

from rlhf.models.patching import Forwards

Product = Callable[[Tensor], Tensor]

_SMALLEST_ONEDNN_WEIGHT = 2**16  # below this, the call costs more than the product

# oneDNN and torch each keep up to 1,024 compiled kernels, 0.7 MB apiece, and every pass has a new
# length. They read these settings on first use.
for _setting in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_setting, "32")


def _suits_onednn(weight: Tensor) -> bool:
    return (
        weight.device.type == "cpu"
        and weight.numel() >= _SMALLEST_ONEDNN_WEIGHT
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and (weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return _onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs_inputs, needs_weight, needs_bias = ctx.needs_input_grad
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            _onednn_linear(grad, weight.t()) if needs_inputs else None,
            _onednn_linear(rows.t(), inputs.reshape(len(rows), -1).t()) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


class _OneDNNLoRA(torch.autograd.Function):
    """A frozen layer and its adapter, with both of their input gradients in one tensor."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, down: Tensor, up: Tensor, base: Any, scale: float
    ) -> Tensor:
        narrow = _onednn_linear(rows, down).mul_(scale)
        ctx.save_for_backward(rows, narrow, down, up)
        ctx.weight, ctx.scale = base.weight, scale
        return _onednn_linear(rows, base.weight, base.bias).addmm_(narrow, up.t())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, narrow, down, up = ctx.saved_tensors
        narrow_grad = _onednn_linear(grad, up.t()).mul_(ctx.scale)
        rows_grad = None
        if ctx.needs_input_grad[0]:
            rows_grad = _onednn_linear(grad, ctx.weight.t()).addmm_(narrow_grad, down)
        return (
            rows_grad,
            narrow_grad.t() @ rows,
            _onednn_linear(narrow.t(), grad.t()).t(),
            None,
            None,
        )


def _is_plain(module: nn.Module) -> bool:
    """Quantized and sharded layers have a weight, or a forward, of their own."""
    return type(module) is nn.Linear and type(module.weight) is nn.Parameter


def training_products(model: nn.Module, dtype: torch.dtype) -> Forwards:
    forwards: dict[nn.Module, Product] = {}
    module: Any
    for module in model.modules():
        if _is_simple_lora(module):
            base = module.base_layer
            is_frozen = not any(one.requires_grad for one in base.parameters())
            is_fast = dtype == torch.float32 and is_frozen and _suits_onednn(base.weight)
            forwards[module] = partial(_lora_by_onednn if is_fast else _lora_in_place, module)
        # In float32, oneDNN uses AVX-512 on processors where the default library does not.
        elif dtype == torch.float32 and _is_plain(module) and _suits_onednn(module.weight):
            forwards[module] = partial(_linear_by_onednn, module)
    return forwards


def _linear_by_onednn(layer: Any, inputs: Tensor) -> Tensor:
    return _OneDNNLinear.apply(inputs, layer.weight, layer.bias)


def _lora_by_onednn(layer: Any, inputs: Tensor) -> Tensor:
    adapter, rows = layer.active_adapters[0], inputs.reshape(-1, inputs.shape[-1])
    halves = (layer.lora_A[adapter].weight, layer.lora_B[adapter].weight)
    output = _OneDNNLoRA.apply(rows, *halves, layer.base_layer, layer.scaling[adapter])
    return output.view(*inputs.shape[:-1], -1)


def _lora_in_place(layer: Any, inputs: Tensor) -> Tensor:
    """peft's forward makes three more tensors of the output's size."""
    adapter, rows = layer.active_adapters[0], inputs.reshape(-1, inputs.shape[-1])
    output = layer.base_layer(rows)
    down, up = linear(rows, layer.lora_A[adapter].weight), layer.lora_B[adapter].weight
    output.addmm_(down, up.to(output.dtype).t(), alpha=layer.scaling[adapter])
    return output.view(*inputs.shape[:-1], -1)


def decoding_products(
    model: nn.Module, dtype: torch.dtype, leaving: Iterable[nn.Module]
) -> Forwards:
    """Products on a snapshot of the weights: LoRA folded in, and laid out for few rows."""
    forwards: dict[nn.Module, Product] = {}
    folded = {part for module in leaving for part in module.modules()}
    for module in model.modules():
        if module in folded:
            continue
        if _is_simple_lora(module):
            forwards[module] = _lora_product(module, dtype)
            folded |= set(module.modules())
        elif _is_plain(module):
            layer: Any = module
            forwards[module] = snapshot(layer.weight, layer.bias, dtype)
    return forwards


def _is_simple_lora(module: Any) -> bool:
    return (
        type(module) is lora.Linear
        and _is_plain(module.base_layer)
        and not (module.lora_variant or module.merged or module.disable_adapters)
        and len(module.active_adapters) == 1
        and module.active_adapters[0] in module.lora_B
        and module.lora_B[module.active_adapters[0]].bias is None
    )


def snapshot(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Product:
    weight, bias = weight.detach().to(dtype), bias if bias is None else bias.detach().to(dtype)
    if not _suits_onednn(weight):
        return lambda inputs: linear(inputs.to(dtype), weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
    return lambda inputs: _onednn_linear(inputs.to(dtype), packed, bias)


def is_foldable(module: nn.Module) -> bool:
    return _is_plain(module) or _is_simple_lora(module)


def write_folded(module: Any, target: Tensor) -> Tensor:
    """The layer's weight, with its adapter if it has one."""
    if _is_plain(module):
        return target.copy_(module.weight)
    adapter = module.active_adapters[0]
    up, down = module.lora_B[adapter].weight, module.lora_A[adapter].weight
    return target.copy_(module.base_layer.weight).addmm_(up, down, alpha=module.scaling[adapter])


def _lora_product(module: Any, dtype: torch.dtype) -> Product:
    adapter, base = module.active_adapters[0], module.base_layer
    if dtype == torch.float32 and base.weight.device.type == "cpu":
        return snapshot(write_folded(module, torch.empty_like(base.weight)), base.bias, dtype)
    down = module.lora_A[adapter].weight.detach()
    up = module.lora_B[adapter].weight.detach() * module.scaling[adapter]
    # Merged into bfloat16, a small update would round away; on a GPU, a copy may not fit.
    frozen = snapshot(base.weight, base.bias, dtype)
    down, up = down.to(dtype), up.to(dtype)
    return lambda inputs: frozen(inputs) + linear(linear(inputs.to(dtype), down), up)
