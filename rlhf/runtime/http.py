"""JSON over HTTP, with a key that goes to one host and into no message."""

import json
import re
import urllib.error
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit, urlunsplit

from rlhf.errors import ConfigError

_WORTH_RETRYING = (408, 409, 425, 429)
_LARGEST_REPLY = 2**26


class RequestFailed(Exception):
    """`status` is None if there was no answer."""

    def __init__(self, problem: str, status: int | None = None, asked_wait: float = 0.0) -> None:
        super().__init__(problem)
        self.status, self.asked_wait = status, asked_wait

    @property
    def may_pass(self) -> bool:
        return self.status is None or self.status >= 500 or self.status in _WORTH_RETRYING


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would carry the key to another host."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class Endpoint:
    def __init__(self, url: str, key: str | None, timeout: float, drop_suffix: str) -> None:
        parts = urlsplit(url)
        self._base = parts._replace(path=parts.path.rstrip("/").removesuffix(drop_suffix))
        self._key, self._timeout, self.host = (key or "").strip(), timeout, parts.netloc
        self._opener = urllib.request.build_opener(_NoRedirects)
        if not re.fullmatch(r"[!-~]*", self._key):
            raise ConfigError("The API key holds a space or a character that no header can carry.")

    def call(self, path: str, payload: Any = None) -> bytes:
        """A POST, or a GET if there is no payload."""
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        request = urllib.request.Request(
            urlunsplit(self._base._replace(path=self._base.path + path)),
            None if payload is None else json.dumps(payload).encode(),
            headers,
        )
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                return response.read(_LARGEST_REPLY)
        except urllib.error.HTTPError as error:
            failure = self._refusal(error)
        except (OSError, HTTPException) as error:
            failure = RequestFailed(self._without_key(repr(error)))
        raise failure  # out here, so that no exception with the request in it is chained

    def _refusal(self, error: urllib.error.HTTPError) -> RequestFailed:
        reply, wait = "", 0.0
        with suppress(OSError, HTTPException), error:
            reply = self._without_key(error.read(4096).decode(errors="replace"))[:400]
        with suppress(ValueError):
            wait = float(error.headers.get("Retry-After", 0))
        return RequestFailed(f"HTTP {error.code}: {reply}", error.code, wait)

    def _without_key(self, text: str) -> str:
        """Servers quote a key that they refuse."""
        for spelling in (self._key, self._key.replace("/", "\\/")) if self._key else ():
            text = text.replace(spelling, "[key]")
        return text
