"""FSDP2. The ordinary model stays in host memory, and a sharded twin of it does the work.

So saving, restoring and the next stage all see an ordinary model, and a checkpoint does not
depend on the number of processes.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from rlhf.errors import ModelError
from rlhf.models.quantized import is_quantized
from rlhf.models.scorer import Scorer
from rlhf.models.weights import Module
from rlhf.runtime.distributed import Cluster


def _with_weights(module: Module, values: Mapping[nn.Parameter, Tensor]) -> Module:
    """A copy of the module's structure around other tensors."""
    memo = {id(old): nn.Parameter(new, old.requires_grad) for old, new in values.items()}
    return copy.deepcopy(module, memo)


def _gathered_dtype(scorer: Scorer, cluster: Cluster) -> torch.dtype | None:
    """None leaves weights as they are: a CPU's autocast does not reconcile a norm's types."""
    return None if cluster.device.type == "cpu" else scorer.plan.dtype


def sharded_twin(scorer: Scorer, cluster: Cluster) -> Scorer:
    """Each layer is a unit. The root holds the embeddings and the head, which may be tied."""
    if is_quantized(scorer):
        raise ModelError("A quantized model cannot be sharded. Use load_in_4bit or fsdp, not both.")
    twin = _with_weights(scorer, {one: one.data for one in scorer.parameters()})
    layers = [one for one in twin.modules() if isinstance(one, GradientCheckpointingLayer)]
    travelling = MixedPrecisionPolicy(
        _gathered_dtype(scorer, cluster), torch.float32, cast_forward_inputs=False
    )
    units: list[Any] = [
        *(fully_shard(one, mesh=cluster.mesh, mp_policy=travelling) for one in reversed(layers)),
        fully_shard(twin, mesh=cluster.mesh, reshard_after_forward=True),
    ]
    for unit in units:  # losses are already shares of the whole, so gradients are summed
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    register_fsdp_forward_method(twin, "embed")
    return twin


@torch.no_grad()
def whole_copy(model: Module, scorer: Scorer, twin: Scorer, cluster: Cluster) -> Module:
    """`model` on this device, with the twin's weights in the type that they compute in."""
    shards = dict(twin.named_parameters())
    values = {
        own: cluster.whole(shards[name].to(_gathered_dtype(scorer, cluster) or own.dtype))
        for name, own in scorer.named_parameters()
    }
    return _with_weights(model, values).to(cluster.device)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def placed_like(value: Tensor, parameter: Tensor) -> Tensor:
    """A copy on the parameter's device; only this process's part, if it is sharded."""
    if isinstance(parameter, DTensor) and value.shape == parameter.shape:
        mesh, placements = parameter.device_mesh, parameter.placements
        return distribute_tensor(value.clone(), mesh, placements, src_data_rank=None)
    return value.to(parameter.device, copy=True)
