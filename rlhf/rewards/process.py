"""A process reward model: a score for each step of a solution."""

import math
import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Any

from rlhf.errors import ConfigError
from rlhf.rewards.classifier import ClassifierReward


class ProcessReward:
    """Scores the solution so far after each step, and puts the score on that step's last token.

    The model is a token classifier, read at the end of each step, or a sequence classifier. With
    one output, that is the score; with several, it is the probability of `label`. Scores add up,
    which pays for extra steps; `average=True` divides them by the number of steps.
    """

    __name__ = "process"

    def __init__(
        self, model: Any, *, separator: str = "\n", average: bool = False, **options: Any
    ) -> None:
        """`options` are those of `ClassifierReward`."""
        if not separator:
            raise ConfigError("separator is the text between steps, and cannot be empty.")
        self._classifier = ClassifierReward(model, **options)
        self._separator, self._average = separator, average
        self.place = self._classifier.place

    def __call__(
        self, prompts: Sequence[Any], completion_ids: Sequence[list[int]], tokenizer: Any
    ) -> list[list[float]]:
        return [self._score(*row, tokenizer) for row in zip(prompts, completion_ids, strict=True)]

    def _score(self, prompt: Any, ids: list[int], tokenizer: Any) -> list[float]:
        def text_of(count: int) -> str:
            return tokenizer.decode(ids[:count], skip_special_tokens=True)

        def spells(opening: str, count: int) -> bool:
            return text_of(count).startswith(opening)

        text, separator = text_of(len(ids)), self._separator
        steps = re.finditer(rf"(?:(?!{re.escape(separator)}).)+", text, re.DOTALL)
        ends = [step.start() + len(step[0].rstrip()) for step in steps if step[0].strip()]
        # Token classifiers are trained to be read at the separator after a step.
        so_far = [text[:end] + separator * self._classifier.scores_tokens for end in ends]
        replies = [
            one if isinstance(prompt, str) else [{"role": "assistant", "content": one}]
            for one in so_far
        ]
        scores = self._classifier([prompt] * len(replies), replies)

        rewards = [0.0] * len(ids)
        for end, score in zip(ends, scores, strict=True):
            # The sampled ids are searched: tokenizing the text again could give other ones.
            count = bisect_left(range(len(ids) + 1), True, key=partial(spells, text[:end]))
            value = (1 + math.tanh(score / 2)) / 2 if self._classifier.gives_log_odds else score
            rewards[count - 1] += value / (len(ends) if self._average else 1)
        return rewards
