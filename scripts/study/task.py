"""Chains of additions and subtractions modulo 100, with a written scratchpad.

Each operation has a letter, by which a small model can keep its place. The reply to `c+5d-8:37` is
`c+5=42d-8=34.`. A signed digit is one token, so a reply has 11 tokens for two operations, and 61
for twelve. The first letter varies, so that a longer problem has no letter that is new.
"""

import random
from functools import cache
from string import ascii_lowercase
from typing import NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

TRAINED_OPERATIONS = range(2, 11)
LONGER_OPERATIONS = (11, 12)  # nothing is trained on problems with this many
LETTERS = ascii_lowercase[:12]
CHANGES = [n for n in range(-9, 10) if n]
MAX_COMPLETION_LENGTH = 80  # DAPO's penalty starts at four fifths, past the longest scratchpad

Rows = list[dict[str, str]]


class Splits(NamedTuple):
    """Sets of problems, no two of which have one in common."""

    taught: Rows  # for SFT
    validation: Rows  # says when SFT stops
    practised: Rows  # for the online methods
    held_out: Rows


def _tokenizer() -> PreTrainedTokenizerFast:
    tokens = [*f"0123456789=:.{LETTERS}", *(f"{change:+}" for change in CHANGES)]
    tokenizer = Tokenizer(models.WordLevel({token: n for n, token in enumerate(tokens)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("[+-]?."), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=".", pad_token=".")


TOKENIZER = _tokenizer()


def worked(start: int, changes: list[int], first: int = 0) -> dict[str, str]:
    """Return a problem's prompt, scratchpad and answer."""
    prompt, completion, total = "", "", start
    for letter, change in zip(LETTERS[first:], changes, strict=False):
        total = (total + change) % 100
        prompt += f"{letter}{change:+}"
        completion += f"{letter}{change:+}={total:02}"
    return {"prompt": f"{prompt}:{start:02}", "completion": completion, "answer": f"{total:02}"}


def is_right(completion: str, answer: str, truncated: bool) -> float:
    """Return 1 if the reply ends with the answer. The steps before it are not checked."""
    return float(not truncated and completion.rpartition("=")[2] == answer)


@cache
def splits() -> Splits:
    """Return the problems, which are the same in every run."""
    rng, seen = random.Random(0), set()

    def new_problem(operations: int) -> dict[str, str]:
        while True:
            problem = (rng.randrange(100), *rng.choices(CHANGES, k=operations))
            if problem not in seen:
                seen.add(problem)
                first = rng.randint(0, len(LETTERS) - operations)
                return worked(problem[0], list(problem[1:]), first)

    def draw(each: int, *longer: int) -> Rows:
        return [new_problem(count) for _ in range(each) for count in (*TRAINED_OPERATIONS, *longer)]

    longer = LONGER_OPERATIONS
    return Splits(draw(6000), draw(40, *longer), draw(1000), draw(100, *longer))
