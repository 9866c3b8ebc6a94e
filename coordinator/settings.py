"""The operator's choices for one coordinator."""

from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path

from tutti_proto.joining import is_loopback


@dataclass(frozen=True)
class Settings:
    home: Path  # keys, certificates and stored responses
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int = 50051
    advertise: str | None = None  # the host by which nodes reach this coordinator
    redis: str | None = None

    aliases: tuple[tuple[str, str], ...] = ()  # (glob pattern, served name)
    reasoning_field: str = "reasoning_content"
    queue_limit: int = 1024
    queue_timeout: float = 30.0  # how long a request waits while no worker of its model runs
    stall_timeout: float = 60.0  # how long one engine step may take
    cache_transfer: str = "auto"  # or "always" or "never"
    keep_alive: float = 10.0
    read_timeout: float = 30.0  # how long a request's head may take, or its body pause
    response_days: float = 30.0

    api_keys: tuple[str, ...] = ()
    admin_key: str | None = None
    trusted_subnets: tuple[IPv4Network | IPv6Network, ...] = ()  # need no key for inference
    share_cache: bool = False  # all keys share cached prompt prefixes
    allowed_hosts: tuple[str, ...] = ()
    cors_origins: tuple[str, ...] = ()
    tls_cert: Path | None = None
    tls_key: Path | None = None

    searxng: str | None = None
    browse_hosts: tuple[str, ...] = ()  # may be fetched though their addresses are not global
    fetch_urls: bool = False  # download the images and files that requests name
    hosted_search: bool = False  # serve the Responses API's `web_search` tool

    @property
    def keyless(self) -> bool:
        """Whether these settings ask for no key. A named key in `home` still does."""
        return is_loopback(self.host) and not self.api_keys and not self.admin_key
