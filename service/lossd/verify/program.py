"""Somebody's program, asked one line at a time. Whatever it does, asking ends in time and says what happened."""

import os
import re
import selectors
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Self, cast

from lossd.verify.suite import BreakdownError
from lossd_client.errors import InvalidError, clip
from lossd_client.wire import json_form
from lossd_client.wire.json_form import Document

_LONGEST_ANSWER = 64 << 20  # bytes
_CHUNK = 1 << 16
_STDERR_BYTES, _STDERR_LINES = 2000, 8
_POLL_SECONDS = 0.2
_SECRET_NAME = re.compile(r"(LOSSD|AWS)_.*(TOKEN|SECRET|PASSWORD|KEY)", re.IGNORECASE)
_ADDRESS_NAME = re.compile(r"(LOSSD|AWS)_.*(URL|ENDPOINT|STORE).*|.*_PROXY", re.IGNORECASE)


def _without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    """Leave out the credentials that lossd is given for its server, its store and proxies, also within addresses."""
    return {
        name: value
        for name, value in environment.items()
        if not (_SECRET_NAME.match(name) or (_ADDRESS_NAME.fullmatch(name) and "@" in value))
    }


class ChildProgram:
    def __init__(self, command: Sequence[str], timeout: float) -> None:
        pipe = subprocess.PIPE
        # In a session of its own, so that its children can be stopped with it.
        self._process = subprocess.Popen(
            command, 0, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True, env=_without_secrets(os.environ)
        )
        self._stdin, self._stdout, self._stderr = cast(
            tuple[IO[bytes], ...], (self._process.stdin, self._process.stdout, self._process.stderr)
        )
        self._timeout = timeout
        self._unsent = b""
        self._received = {self._stdout: bytearray(), self._stderr: bytearray()}
        self._pipes = selectors.DefaultSelector()
        os.set_blocking(self._stdin.fileno(), False)
        for stream in self._received:
            self._pipes.register(stream, selectors.EVENT_READ)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._pipes.close()
        self._process.__exit__(None, None, None)

    def answer(self, vector: Document) -> Document | None:
        line = self._ask(json_form.encode(vector["request"]) + b"\n")
        try:
            answer = json_form.decode(line, "the line")
        except InvalidError as error:
            shown = clip(line.decode(errors="replace"), 80)
            raise BreakdownError(f"printed {shown!r}, but {error}; send anything else to standard error") from None
        if answer.get("skip") is True:
            return None
        if "outputs" not in answer:
            raise BreakdownError(f'printed {clip(line.decode(), 200)!r}, with neither "outputs" nor "skip": true')
        return answer

    def finish(self) -> None:
        """A program that has answered everything must still end well."""
        self._stop_sending()
        self._stdin.close()
        deadline = time.monotonic() + self._timeout
        while self._exchange() or self._process.poll() is None:
            if rest := self._received[self._stdout].strip():
                raise BreakdownError(f"printed {clip(rest[:200].decode(errors='replace'), 80)!r} after its last answer")
            if time.monotonic() > deadline:
                raise BreakdownError(f"was still running {self._timeout:g} s after its input had ended")
        if self._received[self._stdout].strip():
            raise BreakdownError("printed more lines than it was sent")
        if self._process.returncode:
            raise BreakdownError(f"{self._ending()} after its last answer{self._last_words()}")

    def _ask(self, line: bytes) -> bytes:
        if not self._unsent:
            self._pipes.register(self._stdin, selectors.EVENT_WRITE)
        self._unsent += line
        deadline, printed = time.monotonic() + self._timeout, self._received[self._stdout]
        while True:
            if printed[:1].isspace():
                printed[:] = printed.lstrip()
            if (end := printed.find(b"\n")) >= 0:
                break
            if len(printed) > _LONGEST_ANSWER:
                raise BreakdownError(f"printed over {_LONGEST_ANSWER >> 20} MiB without ending the line")
            if time.monotonic() > deadline:
                hint = "end each answer with a newline and flush it, or raise --timeout"
                raise BreakdownError(f"gave no answer within {self._timeout:g} s; {hint}{self._last_words()}")
            ended = self._process.poll() is not None
            if not self._exchange() and ended:
                raise BreakdownError(f"{self._ending()} without answering{self._last_words()}")
        answer = bytes(printed[:end])
        del printed[:end]
        return answer

    def _exchange(self) -> bool:
        """Move whatever bytes the pipes will take or give, and say whether there were any."""
        ready = self._pipes.select(_POLL_SECONDS if self._pipes.get_map() else _POLL_SECONDS / 20)
        for key, _ in ready:
            if key.fileobj is self._stdin:
                self._send()
            elif chunk := os.read(key.fd, _CHUNK):
                self._received[cast(IO[bytes], key.fileobj)] += chunk
            else:
                self._pipes.unregister(key.fileobj)
        del self._received[self._stderr][:-_STDERR_BYTES]
        return bool(ready)

    def _send(self) -> None:
        try:
            rest = self._unsent[os.write(self._stdin.fileno(), self._unsent[:_CHUNK]) :]
        except BrokenPipeError:
            rest = b""
        if rest:
            self._unsent = rest
        else:
            self._stop_sending()

    def _stop_sending(self) -> None:
        if self._unsent:
            self._pipes.unregister(self._stdin)
        self._unsent = b""

    def _ending(self) -> str:
        status = self._process.returncode
        return f"exited with status {status}" if status >= 0 else f"crashed ({signal.strsignal(-status)})"

    def _last_words(self) -> str:
        lines = self._received[self._stderr].decode(errors="replace").splitlines()[-_STDERR_LINES:]
        shown = ("".join(filter(str.isprintable, line)) for line in lines)
        return "\n  its standard error ended:\n" + "\n".join(f"    {line}" for line in shown) if lines else ""
