"""How the doctor reaches one node."""

from urllib.parse import quote

from runner.cli.client import Client


class NodeClient(Client):
    """Its requests go to `node`, and fail rather than move. With no name, any node will do."""

    def __init__(self, client: Client, node: str = "") -> None:
        super().__init__(client.url, client.key)
        self._http.headers["X-Tutti-Node"] = quote(node, safe="")

    def delete(self, path: str) -> None:
        with self._exchange("DELETE", path, None) as response:
            response.read()
