"""One line for each record, as text or JSON. Code passes `extra={"fields": {...}}`."""

import json
import logging
from datetime import UTC, datetime


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = dict(getattr(record, "fields", {}))
        trace = self.formatException(record.exc_info) if record.exc_info else None
        trace = fields.pop("traceback", trace)
        words = [self.formatTime(record, "%H:%M:%S"), record.levelname.lower(), record.getMessage()]
        words += [f"{name}={_quoted(value)}" for name, value in fields.items()]
        lines = [" ".join(words), *(f"    {line}" for line in (trace or "").splitlines())]
        return "\n".join(map(printable, lines))


def printable(text: str) -> str:
    """Escape what could forge a log line or command a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _quoted(value: object) -> str:
    text = str(value)
    return json.dumps(text, ensure_ascii=False) if not text or set(text) & set(' "=') else text


def configure_logs(style: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if style == "json" else TextFormatter())
    # Libraries stay at warnings: at lower levels they log URLs and bodies.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in ("coordinator", "runner"):
        logging.getLogger(package).setLevel(level.upper())
