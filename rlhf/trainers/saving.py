"""What goes into a checkpoint, and how it comes back."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import load_file, save_file

from rlhf.errors import CheckpointError
from rlhf.models.weights import trainable

if TYPE_CHECKING:
    from rlhf.trainers.base import Trainer


def tensor_writer(trainer: "Trainer") -> Callable[[Path], None]:
    """Gathers what is sharded, for the main process to write.

    The policy is saved as an ordinary model; other learners save their trained weights.
    """
    trainer.engine.placement.gather()
    files = {"method": trainer.tensors}
    for name, learner in trainer.learners.items():
        files[f"{name}_optimizer"] = learner.optimizer_tensors()
        if name != "policy":
            files[name] = dict(trainable(learner.scorer))

    def write(folder: Path) -> None:
        if "policy" in trainer.learners:
            trainer.policy.save(folder)
        for name, tensors in files.items():
            plain = {key: one.detach().contiguous() for key, one in tensors.items()}
            save_file(plain, folder / f"{name}.safetensors")

    return write


@torch.no_grad()
def read_tensors(trainer: "Trainer", folder: Path) -> None:
    for name, learner in trainer.learners.items():
        if name == "policy":
            trainer.policy.restore(folder)
        else:
            saved, own = load_file(folder / f"{name}.safetensors"), trainable(learner.scorer)
            shapes = {key: one.shape for key, one in own.items()}
            if shapes != {key: one.shape for key, one in saved.items()}:
                raise CheckpointError(f"Cannot resume {folder}: the {name} has another shape.")
            for key, parameter in own.items():
                parameter.copy_(saved[key])
        learner.restore(load_file(folder / f"{name}_optimizer.safetensors"))
    trainer.tensors |= {
        key: one.clone() for key, one in load_file(folder / "method.safetensors").items()
    }
