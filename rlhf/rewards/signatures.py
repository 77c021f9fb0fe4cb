"""A hook's parameter names say how it is called, and with what."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlhf.data.columns import canonical_name
from rlhf.errors import RewardError, suggest

_OF_ONE = ("completion", "prompt", "completion_ids", "truncated")
_OF_BATCH = ("completions", "prompts", "completion_ids", "truncated")
_OF_RUN = ("trainer_state", "tokenizer", "log_metric", "log_extra")


@dataclass
class Sample:
    """One completion, as hooks see it."""

    prompt: str | list[dict[str, Any]]
    completion: str
    completion_ids: list[int] = field(default_factory=list)
    truncated: bool = False
    columns: Mapping[str, Any] = field(default_factory=dict)
    turns: list[dict[str, Any]] | None = None  # set when an episode had several
    where: str = ""

    @property
    def reply(self) -> str | list[dict[str, Any]]:
        """The completion as TRL passes it: text for a text prompt, messages for a chat."""
        if isinstance(self.prompt, str):
            return self.completion
        return self.turns or [{"role": "assistant", "content": self.completion}]


class Signature:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.name = name
        parameters = inspect.signature(function).parameters.values()
        self.takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters)
        self.named = {
            one.name: one
            for one in parameters
            if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
        }
        self.is_batched = "completions" in self.named or "completion" not in self.named
        if self.is_batched and not (self.takes_all or self.named.keys() & set(_OF_BATCH[:3])):
            raise RewardError(
                f"The reward {name!r} needs a parameter named `completion`, to score one sample, "
                f"or `completions`, to score a batch. It has: {', '.join(self.named) or 'none'}."
            )
        if any(one.kind is one.POSITIONAL_ONLY for one in parameters):
            raise RewardError(f"The reward {name!r} is called by keyword; remove the `/`.")
        self.provided = (*(_OF_BATCH if self.is_batched else _OF_ONE), *_OF_RUN)

    @property
    def required_columns(self) -> list[str]:
        return [
            name
            for name, parameter in self.named.items()
            if name not in self.provided and parameter.default is parameter.empty
        ]

    def check_columns(self, columns: Collection[str], where: str) -> None:
        for name in self.required_columns:
            if name not in columns and canonical_name(name) not in columns:
                raise RewardError(
                    f"The reward {self.name!r} has a parameter {name!r}, but {where} has no such "
                    f"column. {suggest(name, [*columns, *self.provided])}"
                )

    def for_one(self, sample: Sample, of_run: Mapping[str, Any]) -> dict[str, Any]:
        self.check_columns(sample.columns, sample.where)
        own = {name: getattr(sample, name) for name in _OF_ONE}
        return self._wanted({**sample.columns, **own, **of_run})

    def for_batch(self, samples: Sequence[Sample], of_run: Mapping[str, Any]) -> dict[str, Any]:
        names = dict.fromkeys(name for sample in samples for name in sample.columns)
        columns = {name: [sample.columns.get(name) for sample in samples] for name in names}
        for name in self.required_columns:
            columns.setdefault(canonical_name(name), [None] * len(samples))
        if "prompt" not in self.named:
            columns.pop("prompt", None)
        own = {
            "prompts": [sample.prompt for sample in samples],
            "completions": [sample.reply for sample in samples],
            "completion_ids": [sample.completion_ids for sample in samples],
            "truncated": [sample.truncated for sample in samples],
        }
        return self._wanted({**columns, **own, **of_run})

    def _wanted(self, offered: dict[str, Any]) -> dict[str, Any]:
        asked = {
            name: offered[name if name in offered else canonical_name(name)]
            for name in self.named
            if name in offered or canonical_name(name) in offered
        }
        return offered | asked if self.takes_all else asked
