"""A cluster's keys, join secret and certificate: made once, and kept private on disk."""

import json
import os
import secrets
import ssl
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import msgspec

from coordinator.errors import StartupError
from tutti_proto.joining import JoinToken, pin_of
from tutti_proto.transport import TLS_NAME

FORMAT_VERSION = 1
FILE_NAME = "secrets.json"


class _Versioned(msgspec.Struct, frozen=True):
    version: Annotated[int, msgspec.Meta(ge=1)]


class Secrets(_Versioned, frozen=True):
    api_key: str
    admin_key: str
    join_secret: str
    # Self-signed, so it is the cluster's CA too, and every coordinator presents the same one.
    certificate: str
    private_key: str

    @property
    def join_token(self) -> JoinToken:
        return JoinToken(self.join_secret, pin_of(ssl.PEM_cert_to_DER_cert(self.certificate)))

    def __repr__(self) -> str:
        return "Secrets(...)"


def read_secrets(home: Path) -> Secrets | None:
    path = home / FILE_NAME
    try:
        fields = json.loads(path.read_bytes())
        # Not strict, so "1" and 1.0 are 1, as some editors and templates write it.
        if (version := msgspec.convert(fields, _Versioned, strict=False).version) > FORMAT_VERSION:
            raise StartupError(
                f"{path} has format {version}, and this Tutti reads format {FORMAT_VERSION}: "
                "upgrade Tutti"
            )
        stored = msgspec.convert(fields, Secrets, strict=False)
        JoinToken.parse(stored.join_token.encode())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}; choose another --home") from None
    except ValueError as error:
        raise StartupError(
            f"{path} is damaged ({error}): restore it, or delete it to make new keys, which every "
            "client and node will then need"
        ) from None
    return stored


def ensure_secrets(home: Path) -> tuple[Secrets, bool]:
    """Return the stored secrets, and whether this call made them."""
    if stored := read_secrets(home):
        return stored, False
    fresh = _generate()
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=home) as temporary:
            temporary.write(msgspec.json.format(msgspec.json.encode(fresh)))
            temporary.flush()
            os.fsync(temporary.fileno())
            # Unlike a rename, a link lets the first of two racing coordinators win.
            with suppress(FileExistsError):
                os.link(temporary.name, home / FILE_NAME)
    except OSError as error:
        raise StartupError(
            f"cannot keep keys in {home}: {error.strerror}; choose another --home"
        ) from None
    stored = read_secrets(home) or fresh
    return stored, stored == fresh


def _generate() -> Secrets:
    # Imported here: a coordinator needs these megabytes only once in its life.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, TLS_NAME)])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        # The pin is what is trusted, so neither a wrong clock nor age may break a cluster.
        .not_valid_before(datetime(1970, 1, 2, tzinfo=UTC))
        .not_valid_after(datetime(9999, 12, 31, tzinfo=UTC))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(TLS_NAME)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    return Secrets(
        version=FORMAT_VERSION,
        api_key="tutti-" + secrets.token_urlsafe(24),
        admin_key="tutti-admin-" + secrets.token_urlsafe(24),
        join_secret=secrets.token_urlsafe(24),
        certificate=certificate.public_bytes(pem).decode(),
        private_key=key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ).decode(),
    )
