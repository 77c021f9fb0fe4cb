"""The faults that a user can mend. The command line prints their message alone."""

from collections.abc import Iterable
from difflib import get_close_matches


class RLHFError(Exception):
    """Base of every fault in a user's input."""


class ConfigError(RLHFError, ValueError):
    """A config field, a name or a combination of arguments is wrong."""


class DataError(RLHFError, ValueError):
    """The data cannot be read, or a row is malformed."""


class ModelError(RLHFError, ValueError):
    """A model or tokenizer cannot be loaded or used as asked."""


class RewardError(RLHFError, ValueError):
    """A reward hook cannot be called, raised, or returned something unusable."""


class CheckpointError(RLHFError):
    """A run folder or checkpoint cannot be written or resumed."""


class TrainingError(RLHFError, RuntimeError):
    """A run cannot go on."""


def suggest(name: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or all of them."""
    choices = list(choices)
    nearest = get_close_matches(str(name).lower(), choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
