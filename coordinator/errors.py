"""Failures whose message is written for a person."""


class ApiError(Exception):
    """A request cannot be served. Each dialect writes this in its own shape."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        field: str | None = None,
        code: str | None = None,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.field = field
        self.code = code
        self.retry_after = retry_after


class StartupError(Exception):
    """The coordinator cannot start. The message is one line, with the cause and the cure."""
