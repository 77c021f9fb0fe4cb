"""The lines of a text file, whatever its compression, encoding and line ends."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from rlhf.console import logger
from rlhf.data.limits import MAX_ROW_CHARACTERS, TOO_LARGE, is_encodable
from rlhf.errors import DataError

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# UTF-8's Latin letters, punctuation and emoji. Its other sequences also arise in Windows-1252,
# from an accented letter before a closing quotation mark.
_UTF8_SEQUENCE = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|\xe2[\x80-\x9e][\x80-\xbf]|\xf0\x9f")
_NON_ASCII_WORD = re.compile(rb"[\x80-\xff]{5}")  # no Western language has one
_CHUNK = 2**20


def _open(path: Path, mode: str, **options: Any) -> IO[Any]:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    opener: Any = gzip.open if is_gzip else open
    return opener(path, mode, **options)


def _chunks(path: Path) -> Iterator[bytes]:
    with _open(path, "rb") as file:
        while chunk := file.read(_CHUNK):
            yield chunk


def _encoding(path: Path) -> str:
    start = next(_chunks(path), b"")[:4096]
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DataError(f"{path} is a workbook or an archive, not text. Save it as CSV.")
    if 4 * start.count(0) > len(start):
        return "utf-16-be" if start[::2].count(0) > start[1::2].count(0) else "utf-16-le"
    try:
        for _ in codecs.iterdecode(_chunks(path), "utf-8"):
            pass
    except UnicodeDecodeError:
        if any(_UTF8_SEQUENCE.search(one) or _NON_ASCII_WORD.search(one) for one in _chunks(path)):
            return "utf-8"  # a mixture or another code page: reading names the first bad line
        logger.info(f"{path} is not UTF-8; reading it as Windows-1252.")
        return "cp1252"
    return "utf-8"


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise DataError(f"Cannot read {path}: {error}.") from error


class TextFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with _readable(path):
            self.encoding = _encoding(path)

    def lines(self, *, limit: bool = True) -> Iterator[str]:
        """Each ends in a plain newline. With `limit`, an overlong line is refused unread."""
        with (
            _readable(self.path),
            _open(self.path, "rt", encoding=self.encoding, errors="surrogateescape") as file,
        ):
            size = MAX_ROW_CHARACTERS + 1 if limit else -1
            for number, line in enumerate(iter(lambda: file.readline(size), ""), start=1):
                if limit and len(line) > MAX_ROW_CHARACTERS:
                    raise DataError(f"{self.path}, line {number}: {TOO_LARGE}")
                if "\0" in line or not is_encodable(line):
                    raise DataError(
                        f"{self.path}, line {number}: this is not UTF-8, UTF-16 or Windows-1252 "
                        "text, or the file mixes encodings. Save it as UTF-8."
                    )
                yield line.removeprefix("\ufeff")  # joined files have a mark at each seam
