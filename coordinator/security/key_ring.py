"""All the keys that a running coordinator accepts, and who may go without one."""

import asyncio
import ipaddress
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from coordinator.errors import ApiError, StartupError
from coordinator.security.access import Access
from coordinator.security.caller import LOCAL, Caller
from coordinator.security.keys import Key, digest_of
from coordinator.security.last_start import record_start
from coordinator.security.named_keys import PREFIX, NamedKeys
from coordinator.security.secrets import ensure_secrets
from coordinator.settings import Settings
from coordinator.store import Store

log = logging.getLogger(__name__)

_SYNC_SECONDS = 1.0


class KeyRing:
    """Once it asks for keys it goes on asking, whatever is revoked or reloaded."""

    def __init__(self, access: Access, store: Store, grpc_port: int) -> None:
        self.named = NamedKeys(access.settings.home, store)
        self._grpc_port = grpc_port
        self._use(access)

    @asynccontextmanager
    async def running(self) -> AsyncIterator["KeyRing"]:
        await asyncio.to_thread(record_start, self.access, self._grpc_port)
        await self.sync()
        task = asyncio.create_task(self._keep_in_sync())
        try:
            yield self
        finally:
            task.cancel()

    @property
    def required(self) -> bool:
        return bool(self.configured or self.named.all)

    async def configure(self, settings: Settings) -> None:
        """Take the keys and subnets of `settings`. Raises StartupError, and changes nothing."""
        settings = replace(
            self.access.settings,
            api_keys=settings.api_keys,
            admin_key=settings.admin_key,
            trusted_subnets=settings.trusted_subnets,
        )
        self._use(await asyncio.to_thread(Access.of, settings, self.required))
        await asyncio.to_thread(record_start, self.access, self._grpc_port)

    async def prepare_admin_key(self) -> None:
        """Before the first named key, so that the admin is not locked out. Raises ApiError."""
        try:
            await asyncio.to_thread(ensure_secrets, self.access.settings.home)
        except StartupError as error:
            raise ApiError(503, f"No key was added: {error}.", code="store_unavailable") from None

    async def sync(self) -> bool:
        """Call after a change. Returns whether all coordinators can see the named keys."""
        shared = await self.named.sync()
        if self.named.all and not self.configured:
            try:
                await self.configure(self.access.settings)
            except StartupError as error:
                log.error("cannot make an admin key", extra={"fields": {"reason": str(error)}})
        return shared

    async def identify(self, presented: Sequence[bytes], address: str | None) -> Key:
        """`address` is the client's, if a trusted subnet could admit this request."""
        looks_named = any(text.startswith(PREFIX.encode()) for text in presented)
        if looks_named:
            await self.sync()  # so that a change on another coordinator holds at once
        if not self.required:
            return Key(b"", LOCAL, None)
        # Only hashes are compared, so timing shows neither a key nor its length.
        digests = [digest_of(text) for text in presented]
        found = (keys.get(d) for keys in (self.configured, self.named.by_digest) for d in digests)
        if key := max(filter(None, found), key=lambda key: key.caller.admin, default=None):
            return key
        if looks_named:
            problem = "The API key is wrong, or has been revoked or replaced. Ask for a new one."
        # Any other key is ignored there, since many clients cannot do without a placeholder.
        elif address and (caller := self._trusted(address)):
            return Key(b"", caller, None)
        else:
            problem = (
                f"{'The API key is wrong' if presented else 'An API key is needed'}. Send it as "
                f"`Authorization: Bearer KEY` or `x-api-key: KEY`; {self._where_keys_are()}."
            )
        raise ApiError(401, problem, code="invalid_api_key")

    def _where_keys_are(self) -> str:
        if self.access.settings.api_keys:
            return "the coordinator's operator has the keys, which were set with --api-key"
        return "`runner keys` on the coordinator's machine prints it"

    def _trusted(self, address: str) -> Caller | None:
        client = ipaddress.ip_address(address)
        # A listener on `::` sees an IPv4 client as ::ffff:a.b.c.d.
        client = getattr(client, "ipv4_mapped", None) or client
        if any(client in subnet for subnet in self.access.settings.trusted_subnets):
            return Caller(f"subnet-{client}", admin=False, name=f"(subnet {client})")
        return None

    def _use(self, access: Access) -> None:
        self.configured = {key.digest: key for key in access.keys}
        self.access = access

    async def _keep_in_sync(self) -> None:
        """Keeps the file current, and fills a Redis that has restarted."""
        while self.access.settings.redis:
            await asyncio.sleep(_SYNC_SECONDS)
            await self.sync()
