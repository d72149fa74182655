"""Whether a failed call is sent again, and after how long."""

import math
import random
import time
from typing import Any

import httpx

from lossd_client._calls import ApiCall
from lossd_client.errors import UnavailableError

_DEFAULT_RETRIES = 3
_RESTART_SECONDS = 60.0
_FIRST_PAUSE, _LONGEST_POLL, _LONGEST_PAUSE = 0.1, 1.0, 30.0


class Retries:
    """The attempts of one call. `reached` says that the server has answered this client before."""

    def __init__(self, call: ApiCall[Any], timeout: float | None, retries: int | None, reached: bool) -> None:
        self._call = call
        self._allowed = 0 if call.waits_for_server else _DEFAULT_RETRIES if retries is None else retries
        self._patience = 0.0  # seconds for which a server that is down is polled
        if call.waits_for_server:
            self._patience = timeout or math.inf
        elif reached and retries is None:
            self._patience = min(timeout or math.inf, _RESTART_SECONDS)
        self._made = self._polls = 0
        self._paused = 0.0
        self._first_failure: float | None = None

    def pause_after(self, error: httpx.RequestError | UnavailableError) -> float:
        """Seconds to wait. Raises instead if the server may have acted on a call that cannot be repeated."""
        code = error.code if isinstance(error, UnavailableError) else None
        never_sent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
        broke_off = isinstance(error, httpx.NetworkError | httpx.RemoteProtocolError | UnavailableError)
        if not (never_sent or code == "overloaded" or (broke_off and self._call.repeatable)):
            raise _as_unavailable(error)
        # A broken connection is not polled, since this very call may be what makes the server crash.
        if self._patience and (never_sent or code == "http" or self._call.waits_for_server):
            return self._poll(error)
        if self._made >= self._allowed:
            raise _as_unavailable(error)
        self._made += 1
        asked = error.retry_after if isinstance(error, UnavailableError) else None
        return min(asked or _backoff(self._made), _LONGEST_PAUSE) * random.uniform(1, 1.5)

    def _poll(self, error: httpx.RequestError | UnavailableError) -> float:
        self._first_failure = self._first_failure or time.monotonic()
        left = self._patience - max(self._paused, time.monotonic() - self._first_failure)
        if left <= 0:
            raise _as_unavailable(error)
        self._polls += 1
        pause = min(min(_backoff(self._polls), _LONGEST_POLL) * random.uniform(1, 1.5), left)
        self._paused += pause
        return pause


def _backoff(attempt: int) -> float:
    return _FIRST_PAUSE * 2.0 ** min(attempt - 1, 20)


def _as_unavailable(error: httpx.RequestError | UnavailableError) -> UnavailableError:
    if isinstance(error, UnavailableError):
        return error
    server = f"{error.request.url.scheme}://{error.request.url.netloc.decode()}"
    if isinstance(error, httpx.TimeoutException) and not isinstance(error, httpx.ConnectTimeout):
        return UnavailableError(f"{server} did not answer in time", code="timeout")
    return UnavailableError(f"no answer from {server}: {str(error) or type(error).__name__}", code="unreachable")
