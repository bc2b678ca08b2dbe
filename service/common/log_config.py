"""Logging to standard error: one line of text or JSON per message, with secrets redacted."""

import json
import logging
import os
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, Literal

LogFormat = Literal["text", "json"]

# Subprocesses inherit the log format through this environment variable.
FORMAT_VARIABLE = "CLEW_LOG_FORMAT"

_SECRETS = (
    r"clew_[\w-]{43}",
    r"(?<=Bearer )[!-~]+",
    r"(?<=password=)[^\s&]+",
    r"(?<=token=)[^\s&]+",
    r"(?<=ticket=)[^\s&]+",
)
_URL_PASSWORD = re.compile(r"(://[^\s:/@]*:)[^\s/]+@")


class RedactingFormatter(logging.Formatter):
    """Formats records without secrets. JSON output includes a record's `fields` mapping."""

    def __init__(self, format: str, secrets: Iterable[str] = ()) -> None:
        super().__init__()
        self._as_json = format == "json"
        # Redacting every occurrence of a very short secret would reveal it.
        literal_patterns = [re.escape(secret) for secret in secrets if len(secret) >= 8]
        self._secrets = re.compile("|".join([*literal_patterns, *_SECRETS]))

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry: dict[str, Any] = {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": self._redact_secrets(record.getMessage()),
        }
        if record.exc_info:
            entry["exception"] = self._redact_secrets(self.formatException(record.exc_info))
        if self._as_json:
            for name, value in getattr(record, "fields", {}).items():
                entry.setdefault(
                    name, self._redact_secrets(value) if isinstance(value, str) else value
                )
            return json.dumps(entry)
        # Escape user input, which could otherwise forge a log line or control a terminal.
        message = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in entry["message"])
        line = f"{entry['time']} {record.levelname} {record.name}: {message}"
        return f"{line}\n{entry['exception']}" if record.exc_info else line

    def _redact_secrets(self, text: str) -> str:
        return self._secrets.sub("***", _URL_PASSWORD.sub(r"\1***@", text))


def start_logging(format: LogFormat | None = None, secrets: Iterable[str] = ()) -> None:
    """Configure logging in `format`, by default that of the parent process."""
    log_format = os.environ[FORMAT_VARIABLE] = format or os.environ.get(FORMAT_VARIABLE, "text")
    handler = logging.StreamHandler()
    handler.setFormatter(RedactingFormatter(log_format, secrets))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("clew").setLevel(logging.INFO)
    # Per-event logging is too verbose for a terminal.
    logging.getLogger("clew.events").disabled = log_format != "json"
