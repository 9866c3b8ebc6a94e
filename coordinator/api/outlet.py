"""A way to write a stream's next chunk without waking its task.

Resuming a task passes through every layer of the ASGI app, which costs as much as the write.
"""

import asyncio
from collections.abc import Callable

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from coordinator.events import Output

_TRANSPORT = "tutti.transport"


class HttpProtocol(HttpToolsProtocol):
    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["extensions"] = {_TRANSPORT: {"transport": self.transport}}


def outlet_for(
    scope: Scope, write: Callable[[Output, int], bytes], choice: int, longest: int
) -> Callable[[Output], bool]:
    """For a chunked response that has begun. The outlet declines all but short, plain text."""
    transport: asyncio.Transport = scope["extensions"][_TRANSPORT]["transport"]

    def outlet(output: Output) -> bool:
        if (
            output.calls
            or output.logprobs
            or len(output.content) + len(output.reasoning) > longest
            or transport.is_closing()
            or transport.get_write_buffer_size()  # the task knows how to wait for a slow reader
        ):
            return False
        if body := write(output, choice):
            transport.write(b"%x\r\n%b\r\n" % (len(body), body))
        return True

    return outlet
