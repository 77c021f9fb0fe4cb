"""Rewards that look only at the text."""

import re
from collections.abc import Callable
from typing import Any

from rlhf.errors import ConfigError


def after_reasoning(completion: str) -> str:
    """What the model says once it has thought; nothing if it never finished thinking."""
    answer = completion.rpartition("</think>")[2]
    return "" if "<think>" in answer else answer


def tagged_answer(completion: str) -> str:
    """The text in <answer> tags, or all of it. Several different answers count as none."""
    text = after_reasoning(completion)
    tagged = {
        one.strip() for one in re.findall(r"<answer>((?:(?!<answer>).)*?)</answer>", text, re.S)
    }
    return text.strip() if not tagged else tagged.pop() if len(tagged) == 1 else ""


def format_reward(completion: str) -> float:
    """1 for exactly one <think>...</think> block at the start, followed by an answer."""
    has_one_block = completion.count("<think>") == completion.count("</think>") == 1
    return float(
        has_one_block
        and completion.lstrip().startswith("<think>")
        and bool(after_reasoning(completion).strip())
    )


def exact_match_reward(completion: str, answer: Any) -> float | None:
    """1 if the answer is the gold text or one of a list, ignoring case, spacing and a full stop."""

    def normal(text: Any) -> str:
        return " ".join(str(text).casefold().split()).removesuffix(".")

    accepted = answer if isinstance(answer, list | tuple) else [answer]
    golds = {normal(one) for one in accepted if one is not None} - {""}
    return float(normal(tagged_answer(completion)) in golds) if golds else None


def regex_reward(pattern: str, *, whole: bool = False) -> Callable[[str], float]:
    """A reward of 1 when `pattern` occurs in the completion, or with `whole`, is all of it."""
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except (re.error, TypeError) as error:
        raise ConfigError(f"{pattern!r} is not a regular expression: {error}.") from None

    def regex(completion: str) -> float:
        return float(
            bool(compiled.fullmatch(completion.strip()) if whole else compiled.search(completion))
        )

    return regex


def length_reward(target: int, *, tolerance: int | None = None) -> Callable[..., float]:
    """A reward of 0 up to `target` tokens, falling to -1 over `tolerance` (or `target`) more."""
    span = target if tolerance is None else tolerance
    if target < 1 or span < 1:
        raise ConfigError("target and tolerance are token counts from 1.")

    def length(completion: str, completion_ids: list[int]) -> float:
        return max(-1.0, min(0.0, (target - len(completion_ids)) / span))

    return length


def repetition_reward(n: int = 3) -> Callable[[str], float]:
    """A reward of minus the share of word n-grams that are repeats: near -1 for a loop."""
    if n < 1:
        raise ConfigError("n is a number of words from 1.")

    def repetition(completion: str) -> float:
        words = completion.casefold().split()
        grams = [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
        return len(set(grams)) / len(grams) - 1 if grams else 0.0

    return repetition
