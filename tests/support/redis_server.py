"""A real redis-server, which keeps nothing when it restarts."""

import shutil

from tests.support.processes import Process, free_port


class RedisServer(Process):
    def __init__(self, port=None, *arguments):
        program = shutil.which("redis-server")
        assert program, "redis-server is not installed: `make test` installs it"
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        flags = ("--port", self.port, "--bind", "127.0.0.1", "--save", "", *arguments)
        super().__init__(program, *flags)

    def __enter__(self):
        self.wait_for_output("Ready to accept connections")
        return self
