"""What the library says to the person running it."""

import logging
import os
import re
import sys
import traceback
from pathlib import Path

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out control characters, so that data and samples cannot drive a terminal."""
    escaped = _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
    return escaped.encode("utf-8", "backslashreplace").decode("utf-8")


def excerpt(value: object, limit: int = 80) -> str:
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def users_traceback(error: BaseException) -> str:
    """The traceback without our own frames and the import machinery's."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = (f"{Path(__file__).parent}{os.sep}", "<frozen importlib")
    theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
    lines = [*traceback.format_list(theirs), *traceback.format_exception_only(error)]
    return ("Traceback (most recent call last):\n" * bool(theirs) + "".join(lines)).rstrip()


class _Printable(logging.Filter):
    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = printable(record.getMessage()), None
        return True


class _Fallback(logging.Handler):
    """Prints above the progress bar, unless the application has set up logging itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            from tqdm import tqdm

            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


logger = logging.getLogger("rlhf")
logger.addFilter(_Printable())
logger.addHandler(_Fallback())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
