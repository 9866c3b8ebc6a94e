"""How to reach one coordinator, once its certificate has been checked against the pin."""

import asyncio
import ssl
from contextlib import suppress
from dataclasses import dataclass, field

import grpc

from tutti_proto import transport
from tutti_proto.cluster_pb2_grpc import ClusterStub
from tutti_proto.joining import JoinToken, pin_of, split_address

_HANDSHAKE_SECONDS = 5


class Refused(Exception):
    """One end refuses the other, and dialling again will not change that."""


@dataclass(frozen=True)
class Endpoint:
    address: str
    certificate: bytes | None = None
    secret: str | None = field(default=None, repr=False)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        version = (transport.PROTOCOL_KEY, transport.PROTOCOL_VERSION)
        return (version, (transport.SECRET_KEY, self.secret)) if self.secret else (version,)

    def channel(self) -> grpc.Channel:
        if self.certificate is None:
            return grpc.insecure_channel(self.address, self._options)
        credentials = grpc.ssl_channel_credentials(self.certificate)
        return grpc.secure_channel(self.address, credentials, self._options)

    def async_channel(self) -> grpc.aio.Channel:
        if self.certificate is None:
            return grpc.aio.insecure_channel(self.address, self._options)
        credentials = grpc.ssl_channel_credentials(self.certificate)
        return grpc.aio.secure_channel(self.address, credentials, self._options)

    @property
    def _options(self) -> list[tuple[str, int | str]]:
        options = [*transport.CHANNEL_OPTIONS]
        if self.certificate:
            options.append(("grpc.ssl_target_name_override", transport.TLS_NAME))
        return options


async def find_endpoint(address: str, token: JoinToken | None, *, token_needed: bool) -> Endpoint:
    """Raises OSError while nothing answers. The secret goes to the pinned certificate alone."""
    der = await _presented_certificate(address)
    if der is None:
        if token_needed:
            raise Refused(
                "it does not speak TLS, so it is not the coordinator that the join token is for: "
                "check the address, or leave out --join-token for one that listens on loopback"
            )
        return Endpoint(address)
    certificate = ssl.DER_cert_to_PEM_cert(der).encode()
    if token and token.pin == pin_of(der):
        return Endpoint(address, certificate, token.secret)
    cure = "paste the line that `runner keys` prints on the coordinator's machine"
    if token_needed:
        await _notify(Endpoint(address, certificate), (transport.REFUSAL_KEY, "certificate"))
        raise Refused(f"its certificate is not the one that the join token pins: {cure}")
    await _notify(Endpoint(address, certificate))
    raise Refused(f"it needs a --join-token: {cure}")


async def _presented_certificate(address: str) -> bytes | None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # Nothing is sent on this connection; it only fetches the certificate to compare with the pin.
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    async with asyncio.timeout(_HANDSHAKE_SECONDS):
        try:
            _, writer = await asyncio.open_connection(*split_address(address), ssl=context)
        except (ssl.SSLError, ConnectionResetError):
            return None
    der: bytes = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
    writer.transport.abort()
    return der


async def _notify(endpoint: Endpoint, *metadata: tuple[str, str]) -> None:
    """Call without the secret, so that the coordinator's operator sees the refusal too."""
    async with endpoint.async_channel() as channel:
        with suppress(grpc.RpcError):
            call = ClusterStub(channel).Control(
                iter(()), metadata=(*endpoint.metadata, *metadata), timeout=_HANDSHAKE_SECONDS
            )
            await call.read()


def refusal_in(error: grpc.RpcError) -> str | None:
    """The coordinator's reason, if it refused the call rather than being lost."""
    if error.code() is grpc.StatusCode.UNIMPLEMENTED:
        return "it is not a Tutti coordinator of this version: check the address, or upgrade"
    refusals = ("UNAUTHENTICATED", "FAILED_PRECONDITION", "ALREADY_EXISTS")
    return error.details() if error.code().name in refusals else None
