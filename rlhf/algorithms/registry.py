"""Advantage estimators and policy losses, by name. Users' own sit beside the built-in ones."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from rlhf.errors import ConfigError, suggest

Entry = TypeVar("Entry")
Function = TypeVar("Function", bound=Callable[..., Any])


class Registry(Generic[Entry]):
    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.entries: dict[str, Entry] = {}
        self._built_in: set[str] = set()

    def add(self, name: str, entry: Entry, *, built_in: bool = False) -> None:
        """A user's name may be added again, as when a notebook cell is rerun."""
        if not isinstance(name, str) or not name.strip():
            raise ConfigError(f"Give the {self.kind} a name, such as 'mine'.")
        key = name.strip().lower()
        if key in self._built_in:
            raise ConfigError(f"{name!r} is a built-in {self.kind}. Choose another name.")
        self.entries[key] = entry
        if built_in:
            self._built_in.add(key)

    def __getitem__(self, name: str) -> Entry:
        key = str(name).strip().lower()
        if key not in self.entries:
            raise ConfigError(f"Unknown {self.kind} {name!r}. {suggest(name, self.entries)}")
        return self.entries[key]


@dataclass(frozen=True)
class Estimator:
    function: Callable[..., Any]
    needs_groups: bool = False
    needs_values: bool | None = None  # None: it gets values if the method has a critic


@dataclass(frozen=True)
class PolicyLoss:
    function: Callable[..., Any]
    zero_without_advantage: bool = False  # lets rows whose advantage is 0 skip the model
    choose_tokens: Callable[..., Any] | None = None  # runs once on the whole minibatch


ESTIMATORS: Registry[Estimator] = Registry("advantage estimator")
POLICY_LOSSES: Registry[PolicyLoss] = Registry("policy loss")


def register_advantage_estimator(name: str) -> Callable[[Function], Function]:
    """Make a function available as `advantage_estimator=name`.

    It is called once a step, on the whole batch, as
    `function(token_level_rewards, response_mask, index, **kwargs)` and returns
    `(advantages, returns)`, both shaped like the mask.
    """
    return _registrar(ESTIMATORS, name, Estimator)


def register_policy_loss(name: str) -> Callable[[Function], Function]:
    """Make a function available as `policy_loss_type=name`.

    It is called once a micro-batch as
    `function(log_probs, old_log_probs, advantages, config, loss_mask, rollout_logprobs)`
    and returns `(loss, clip_fraction)`. Return the loss per token, which is exact under any
    split; a scalar is weighted by its micro-batch's share of the update.
    """
    return _registrar(POLICY_LOSSES, name, PolicyLoss)


def _registrar(
    registry: Registry[Entry], name: str, entry: Callable[..., Entry]
) -> Callable[[Function], Function]:
    if callable(name):
        raise ConfigError(f"Give the {registry.kind} a name: @register_...('mine').")

    def register(function: Function) -> Function:
        registry.add(name, entry(function))
        return function

    return register


def call_with_known(function: Callable[..., Any], *args: Any, **offered: Any) -> Any:
    """Call with those of the offered keywords that the function has a parameter for."""
    parameters = inspect.signature(function).parameters
    if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        offered = {name: value for name, value in offered.items() if name in parameters}
    return function(*args, **offered)
