"""The log: one JSON object a line, on standard error."""

import logging
import re
from datetime import UTC, datetime

import orjson

from lossd.settings import Settings

_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "color_message"}
_URL_PASSWORD = r"(?<=://)[^/\s]*@"
_SHORTEST_HIDDEN_TOKEN = 6  # a shorter one would blot out parts of ordinary words


class JsonLines(logging.Formatter):
    """lossd logs no secret itself, but a library's exception or a caller's path may hold one."""

    def __init__(self, token: str) -> None:
        super().__init__()
        hidden = [re.escape(token)] if len(token) >= _SHORTEST_HIDDEN_TOKEN else []
        self._secret = re.compile("|".join([*hidden, _URL_PASSWORD]))

    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": datetime.fromtimestamp(record.created, UTC), "level": record.levelname.lower()}
        entry |= {"pid": record.process, "message": record.getMessage()}
        entry |= {key: value for key, value in vars(record).items() if key not in _STANDARD_ATTRIBUTES}
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        shown = {key: self._hide(value) for key, value in entry.items() if value is not None}
        return orjson.dumps(shown, str).decode()

    def _hide(self, value: object) -> object:
        return self._secret.sub("***", value).encode(errors="replace").decode() if isinstance(value, str) else value


def configure(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines(settings.token.get_secret_value().strip() if settings.token else ""))
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.captureWarnings(True)
    logging.getLogger("lossd").setLevel(level)
    logging.getLogger("lossd.access").setLevel(logging.INFO)  # the gate decides which requests are logged
