"""Whatever a user passes as a config, as the config of one method."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

from rlhf.config.base import TrainingConfig
from rlhf.config.files import read_run_file
from rlhf.config.schema import describe
from rlhf.errors import ConfigError

Config = TypeVar("Config", bound=TrainingConfig)


def as_config(
    config_class: type[Config], given: Any, defaults: Mapping[str, Any] | None = None
) -> Config:
    """A checked copy. The fields that the user set win over `defaults`, then the class's own.

    `given` is a config of this class or a related one, a mapping, a YAML file or None.
    """
    target = config_class
    if isinstance(given, str | os.PathLike):
        fields = read_run_file(given).fields
    elif isinstance(given, TrainingConfig):
        fields = given.chosen()
        if isinstance(given, config_class):
            target = type(given)
        elif not issubclass(config_class, type(given)):
            raise ConfigError(
                f"This method takes a {config_class.__name__}, not a {type(given).__name__}."
            )
    elif isinstance(given, Mapping | None):
        fields = {str(name): value for name, value in (given or {}).items()}
    else:
        kind = f"{type(given).__module__}.{type(given).__name__}"
        raise ConfigError(
            f"Pass an rlhf.{config_class.__name__}, a dict or a YAML file, not a {kind}."
        )
    known, given_names, defaults = describe(target), set(fields), defaults or {}
    for name, value in defaults.items():
        if name == "eps_clip_high" and "clip_ratio" in defaults.keys() & given_names:
            continue  # a preset's two bounds go together
        if name not in fields:
            fields[name] = value
        elif name in known and isinstance(value, Mapping) and isinstance(fields[name], Mapping):
            fields[name] = {**value, **fields[name]}
    return target(**fields)
