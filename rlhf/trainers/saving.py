"""What goes into a checkpoint, and how it comes back."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import load_file, save_file

from rlhf.errors import CheckpointError
from rlhf.runtime.optimizers import optimizer_tensors, restore_optimizer

if TYPE_CHECKING:
    from rlhf.trainers.base import Trainer


def write_tensors(trainer: "Trainer", folder: Path) -> None:
    """The policy is saved as an ordinary model; other learners save their trained weights."""
    for name, learner in trainer.learners.items():
        if name == "policy":
            trainer.policy.save(folder)
        else:
            _save(dict(learner.parameters), folder / f"{name}.safetensors")
        state = optimizer_tensors(learner.optimizer, learner.parameters)
        _save(state, folder / f"{name}_optimizer.safetensors")
    _save(trainer.tensors, folder / "method.safetensors")


@torch.no_grad()
def read_tensors(trainer: "Trainer", folder: Path) -> None:
    for name, learner in trainer.learners.items():
        if name == "policy":
            trainer.policy.restore(folder)
        else:
            saved = load_file(folder / f"{name}.safetensors")
            shapes = {key: one.shape for key, one in learner.parameters.items()}
            if shapes != {key: one.shape for key, one in saved.items()}:
                raise CheckpointError(f"Cannot resume {folder}: the {name} has another shape.")
            for key, parameter in learner.parameters.items():
                parameter.copy_(saved[key])
        state = load_file(folder / f"{name}_optimizer.safetensors")
        restore_optimizer(learner.optimizer, learner.parameters, state)
    trainer.tensors |= {
        key: one.clone() for key, one in load_file(folder / "method.safetensors").items()
    }


def _save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    save_file({key: one.detach().contiguous() for key, one in tensors.items()}, path)
