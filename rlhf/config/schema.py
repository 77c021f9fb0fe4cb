"""How config fields are declared and checked."""

import dataclasses
import math
import numbers
import operator
import os
import types
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, Literal, Self, Union, get_args, get_origin, get_type_hints
from urllib.parse import urlsplit

from rlhf.console import excerpt
from rlhf.errors import ConfigError, suggest

_BOUNDS = {
    "above": operator.gt,
    "at_least": operator.ge,
    "below": operator.lt,
    "at_most": operator.le,
}

# Names from TRL and SkyRL, which a nearest-spelling guess would miss.
_FOREIGN_NAMES = {
    "beta": "kl_coeff",
    "epsilon": "clip_ratio",
    "epsilon_high": "eps_clip_high",
    "gradient_accumulation_steps": "max_tokens_per_pass",
    "kl_loss_coef": "kl_coeff",
    "lambd": "lam",
    "lr": "learning_rate",
    "mask_truncated_completions": "apply_overlong_filtering",
    "max_new_tokens": "max_completion_length",
    "n_samples_per_prompt": "group_size",
    "num_generations": "group_size",
    "num_iterations": "ppo_epochs",
    "per_device_train_batch_size": "batch_size",
    "scale_rewards": "grpo_norm_by_std",
    "use_vllm": "vllm",
    "vllm_server_base_url": "vllm",
}


def option(default: Any, help: str, **bounds: float) -> Any:
    """A field with its help text and bounds (`above`, `at_least`, `below`, `at_most`)."""
    metadata = {"help": help, "bounds": bounds}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def is_address(url: str) -> bool:
    with suppress(ValueError):
        parts = urlsplit(url)
        has_host = bool(parts.hostname) and parts.port != 0
        return parts.scheme in ("http", "https") and has_host and not parts.username
    return False


class Derived(float):
    """A value copied from another field, so that it follows that field in a changed copy."""


@dataclasses.dataclass(frozen=True)
class FieldInfo:
    name: str
    hint: Any
    default: Any
    help: str
    bounds: Mapping[str, float]


@cache
def describe(config_class: type) -> dict[str, FieldInfo]:
    """A subclass that only changes a default keeps the help and bounds of its parent."""
    hints = get_type_hints(config_class)
    infos = {}
    for one in dataclasses.fields(config_class):
        declared = (
            getattr(base, "__dataclass_fields__", {}).get(one.name) for base in config_class.__mro__
        )
        metadata: Mapping[str, Any] = next(
            (it.metadata for it in declared if it and it.metadata), {}
        )
        default = one.default_factory() if callable(one.default_factory) else one.default
        infos[one.name] = FieldInfo(
            one.name, hints[one.name], default, metadata.get("help", ""), metadata.get("bounds", {})
        )
    return infos


def alternatives(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, types.UnionType) else (hint,)


class _NamesChecked(type):
    def __call__(cls, *args: Any, **values: Any) -> Any:
        known = describe(cls)
        if args:
            raise ConfigError(f"{cls.__name__} takes its fields by name only.")
        for name in values:
            if name not in known:
                ours = _FOREIGN_NAMES.get(name, "")
                hint = f"Here it is {ours!r}." if ours in known else suggest(name, known)
                raise ConfigError(f"{cls.__name__} has no field {name!r}. {hint}")
        config = super().__call__(**values)
        # `dataclasses.replace` passes every field, which says nothing of what was meant.
        config._given = frozenset(values) if len(values) < len(known) else frozenset()
        return config


@dataclasses.dataclass(kw_only=True)
class Checked(metaclass=_NamesChecked):
    """A dataclass whose names, types and bounds are checked on construction."""

    def __post_init__(self) -> None:
        for info in describe(type(self)).values():
            setattr(self, info.name, _checked(info, getattr(self, info.name)))

    def chosen(self) -> dict[str, Any]:
        """The fields that the user set, as opposed to those left at their defaults."""
        known = describe(type(self))
        for name in vars(self).keys() - known.keys() - {"_given"}:
            raise ConfigError(
                f"{type(self).__name__} has no field {name!r}. {suggest(name, known)}"
            )
        return {
            name: value
            for name, info in known.items()
            if not isinstance(value := getattr(self, name), Derived)
            and (name in vars(self)["_given"] or value != info.default)
        }

    def to_dict(self) -> dict[str, Any]:
        """Plain values that construct an equal config."""

        def plain(value: Any) -> Any:
            if isinstance(value, Checked):
                return value.to_dict()
            return None if isinstance(value, Derived) else value

        return {name: plain(getattr(self, name)) for name in describe(type(self))}

    def copy(self) -> Self:
        return type(self)(**self.chosen())


def _checked(info: FieldInfo, value: Any) -> Any:
    if isinstance(value, Derived):
        return None
    options = alternatives(info.hint)
    if value is None and type(None) in options:
        return None
    for hint in options:
        converted = _converted(info, hint, value)
        if converted is not None:
            break
    else:
        wanted = " or ".join(_wanted(hint) for hint in options)
        raise ConfigError(f"{info.name} must be {wanted}, not {excerpt(value)}.")
    for bound, limit in info.bounds.items():
        if not _BOUNDS[bound](converted, limit):
            raise ConfigError(
                f"{info.name} must be {bound.replace('_', ' ')} {limit}, not {value}."
            )
    return converted


def _converted(info: FieldInfo, hint: Any, value: Any) -> Any:
    """`value` as the type `hint`, or None if it is not one."""
    if get_origin(hint) is Literal and isinstance(value, str):
        if value.strip().lower() not in get_args(hint):
            raise ConfigError(f"Unknown {info.name} {value!r}. {suggest(value, get_args(hint))}")
        return value.strip().lower()
    if get_origin(hint) is list and isinstance(value, list | tuple):
        items = [_converted(info, get_args(hint)[0], item) for item in value]
        return None if None in items else items
    if get_origin(hint) is dict and isinstance(value, Mapping):
        return dict(value)
    if hint in (int, float):
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            return None
        is_valid = math.isfinite(value) and (hint is float or value == math.floor(value))
        return hint(value) if is_valid else None
    if hint is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(hint, _NamesChecked):
        defaults = info.default.chosen() if isinstance(info.default, Checked) else {}
        if isinstance(value, str | None) and "type" in describe(hint):
            value = {"type": value}
        if isinstance(value, Mapping):
            return hint(**{**defaults, **{str(name): one for name, one in value.items()}})
        return value.copy() if isinstance(value, hint) and isinstance(value, Checked) else None
    if hint is Any or (isinstance(hint, type) and isinstance(value, hint)):
        return value
    return None


def _wanted(hint: Any) -> str:
    names = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}
    if get_origin(hint) is Literal:
        return "one of " + ", ".join(get_args(hint))
    if get_origin(hint) is list:
        return f"a list, each item {_wanted(get_args(hint)[0])}"
    return "None" if hint is type(None) else names.get(hint, "a mapping")
