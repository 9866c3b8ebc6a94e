"""Failures whose message is written for a person."""


class RunnerError(Exception):
    """The operator must act. The message is one line, with the cause and the cure."""


class InvalidRequest(Exception):
    """The client must act. `field` is the Chat Completions name of the field at fault."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


class PromptTooLong(InvalidRequest):
    def __init__(self, tokens: int, maximum: int, field: str = "messages") -> None:
        # Agents match this wording to know when to compact their history.
        super().__init__(f"prompt is too long: {tokens} tokens > {maximum} maximum", field)
