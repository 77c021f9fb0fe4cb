"""Running a completion's code against its row's tests."""

import ast
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rlhf.console import excerpt
from rlhf.errors import RewardError
from rlhf.rewards.sandbox import Sandbox
from rlhf.rewards.text import after_reasoning

_FENCED = re.compile(r"```[ \t]*([\w+-]*)[^\n`]*\n(.*?)(?:```|\Z)", re.DOTALL)
_DEFINITION = re.compile(r"^(?:def|class) |input\(|stdin", re.MULTILINE)


class CodeReward:
    """1 if the completion's Python passes all of the row's `tests`, and 0 if not.

    `tests` is assertions, as one text or a list; or a list of {"input", "output"} pairs for a
    program that reads standard input. `timeout` is in seconds, for each run of the program.
    """

    __name__ = "code"

    def __init__(
        self,
        *,
        timeout: float = 5.0,
        memory_mb: int = 1024,
        output_kb: int = 1024,
        allow_unsandboxed: bool = False,
    ) -> None:
        self._sandbox = Sandbox(timeout, memory_mb, output_kb, allow_unsandboxed)
        self.concurrency = min(8, os.cpu_count() or 1)

    def __call__(self, completion: str, tests: Any) -> float | None:
        assertions, pairs = _read_tests(tests)
        if not assertions and not pairs:
            return None
        program = _program(completion)
        if not program.strip() or (
            assertions and not self._sandbox.run(program, checks=assertions).succeeded
        ):
            return 0.0
        for given, expected in pairs:
            outcome = self._sandbox.run(program, stdin=given)
            if not outcome.succeeded or _lines(outcome.output) != _lines(expected):
                return 0.0
        return 1.0


def _program(completion: str) -> str:
    """The last Python block that is more than a usage example, or else the bare text."""
    text = after_reasoning(completion)
    blocks = [
        code
        for language, code in _FENCED.findall(text)
        if language.lower() in ("", "py", "python", "python3")
    ]
    return ([one for one in blocks if _DEFINITION.search(one)] or blocks or [text])[-1]


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]


def _read_tests(tests: Any) -> tuple[str, list[tuple[str, str]]]:
    if isinstance(tests, str) and tests.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            tests = json.loads(tests)
    if isinstance(tests, Mapping) and {"inputs", "outputs"} <= tests.keys():
        tests = list(zip(tests["inputs"], tests["outputs"], strict=True))
    lines, pairs = [], []
    for test in tests if isinstance(tests, list | tuple) else [] if tests is None else [tests]:
        if isinstance(test, Mapping) and {"input", "output"} <= test.keys():
            test = (test["input"], test["output"])
        if isinstance(test, str):
            lines.append(test)
        elif (
            isinstance(test, list | tuple)
            and len(test) == 2
            and all(isinstance(one, str | int | float) for one in test)
        ):
            pairs.append((str(test[0]), str(test[1])))
        else:
            raise RewardError(
                f"A test is an assertion, or an input and an output, not {excerpt(test)}."
            )
    assertions = "\n".join(lines).strip()
    if assertions:
        _check_can_fail(assertions)
    return assertions, pairs


def _check_can_fail(assertions: str) -> None:
    """Tests that never run, or never assert, would reward every program."""
    try:
        tree = ast.parse(assertions)
    except SyntaxError as error:
        raise RewardError(f"The tests are not valid Python: {error}.") from None
    runs_something = any(
        isinstance(node, ast.Assert | ast.Call | ast.Raise)
        for statement in tree.body
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef)
        for node in ast.walk(statement)
    )
    if not runs_something or not re.search(r"assert|raise", assertions):
        raise RewardError(
            "The tests cannot fail: they assert nothing, or only define functions. "
            "Write assert statements, or add the call, such as check(my_function)."
        )
