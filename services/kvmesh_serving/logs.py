"""Log lines, for people or for collectors."""

import json
import logging
from datetime import UTC, datetime
from typing import Literal, TypeAlias

LogFormat: TypeAlias = Literal["text", "json"]


def configure_logs(log_format: LogFormat) -> None:
    """Send our notices, and libraries' warnings, to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    handler.addFilter(lambda record: record.levelno >= logging.WARNING or record.name.startswith("kvmesh"))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.captureWarnings(True)


def printable(text: str) -> str:
    """Text in which line breaks, terminal escapes and other invisible characters are spelled out."""
    return text if text.isprintable() else "".join(one if one.isprintable() else repr(one)[1:-1] for one in text)


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        lines = [f"{_time(record)} {record.levelname:<7} {record.name}: {record.getMessage()}"]
        if record.exc_info:
            # Indented, so that an exception's text cannot pass for a record of its own.
            lines += ["  " + line for line in self.formatException(record.exc_info).split("\n")]
        return "\n".join(map(printable, lines))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": _time(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields)


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
