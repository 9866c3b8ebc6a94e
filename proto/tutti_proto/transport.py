"""What both ends of a gRPC connection must agree on."""

from collections.abc import Iterable, Iterator

from tutti_proto.generation_pb2 import FAILURE_KIND_INVALID, Failure, Update

PROTOCOL_VERSION = "1"
PROTOCOL_KEY = "tutti-protocol"
SECRET_KEY = "tutti-secret"
# Sent instead of the secret by a node that rejects the certificate, so that both ends can say so.
REFUSAL_KEY = "tutti-refusal"

# The name in every coordinator's certificate. Trust comes from the pin, not from DNS.
TLS_NAME = "tutti-coordinator"

HEARTBEAT_SECONDS = 0.5
# A model that is in use stays loaded for at least this long before another may preempt it.
TURN_SECONDS = 10.0

# One message over this would end its stream, and all of a worker's replies with it. So a message
# holds requests or updates up to BATCH_BYTES, or else a single one of at most MAX_ITEM_BYTES.
MAX_MESSAGE_BYTES = 256 << 20
MAX_ITEM_BYTES = 128 << 20
BATCH_BYTES = 1 << 20
# On arrival, which leaves room for restored reasoning and for a resumed reply's tokens.
MAX_REQUEST_BYTES = 64 << 20

_SHARED_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Together these notice a frozen or unreachable peer in about three seconds.
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.keepalive_timeout_ms", 2000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.ping_timeout_ms", 2000),
]

SERVER_OPTIONS = [
    *_SHARED_OPTIONS,
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
    # Otherwise a second coordinator binds a busy port and silently takes half of the nodes.
    ("grpc.so_reuseport", 0),
]

CHANNEL_OPTIONS = [
    *_SHARED_OPTIONS,
    # A new channel must really dial, not inherit the back-off of one that failed.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
]


def batches(updates: Iterable[Update]) -> Iterator[list[Update]]:
    """Group updates into messages, in order. There is always one, which may be empty.

    An update too large for any message becomes a failure, and its sender must drop the request.
    """
    batch: list[Update] = []
    total = 0
    for update in updates:
        if (size := update.ByteSize()) > MAX_ITEM_BYTES:
            message = (
                f"The answer would take over {MAX_ITEM_BYTES >> 20} MiB. Ask for less at once."
            )
            failure = Failure(kind=FAILURE_KIND_INVALID, message=message)
            update = Update(id=update.id, failure=failure)
            size = update.ByteSize()
        if batch and total + size > BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(update)
        total += size
    yield batch
