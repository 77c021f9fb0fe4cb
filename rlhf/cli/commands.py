"""What each command does."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from peft import LoraConfig

from rlhf.cli.inspection import describe_run
from rlhf.cli.user_code import load_hook, load_module
from rlhf.config.files import RunFile
from rlhf.errors import ConfigError, suggest
from rlhf.methods import METHODS
from rlhf.models.policy import Policy
from rlhf.trainers.base import Trainer


def train(request: RunFile) -> None:
    _trainer(request).train(request.run.get("resume"))


def check(request: RunFile) -> None:
    print(describe_run(_trainer(request)))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _trainer(request: RunFile) -> Trainer:
    run = request.run
    for plugin in _listed(run.get("plugin")):
        load_module(str(plugin))
    online = {
        "reward_funcs": [load_hook(address) for address in _listed(run.get("reward"))] or None,
        "reward_model": run.get("reward_model"),
        "tools": [load_hook(address) for address in _listed(run.get("tools"))] or None,
        "environment": load_hook(run["environment"]) if "environment" in run else None,
    }
    if "method" not in run:
        raise ConfigError(f"Say which method to use with --method: {', '.join(METHODS.entries)}.")
    method = METHODS[run["method"]]
    config = method.configure(request.fields)
    if "data" not in run:
        raise ConfigError("Say what to train on with --data: a file, a pattern or a hub name.")
    trainer = method.build(
        Policy(
            run.get("model"), run.get("tokenizer"), _lora(run["lora"]) if "lora" in run else None
        ),
        config,
        online,
        train_dataset=run["data"],
        eval_dataset=run.get("eval_data"),
    )
    trainer.sources["plugin"] = tuple(_listed(run.get("plugin")))
    return trainer


def _lora(entries: Mapping[str, Any]) -> LoraConfig:
    known = [one.name for one in dataclasses.fields(LoraConfig)]
    for name in entries:
        if name not in known:
            raise ConfigError(f"lora has no field {name!r}. {suggest(name, known)}")
    settings = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear", **entries}
    if settings["target_modules"] == ["all-linear"]:
        settings["target_modules"] = "all-linear"
    if not isinstance(settings["r"], int) or settings["r"] < 1:
        raise ConfigError(f"The LoRA rank is a whole number from 1, not {settings['r']!r}.")
    try:
        return LoraConfig(**settings)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"lora: {error}") from error
