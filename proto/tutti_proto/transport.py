"""What both ends of a gRPC connection must agree on."""

PROTOCOL_VERSION = "1"
PROTOCOL_KEY = "tutti-protocol"
SECRET_KEY = "tutti-secret"
# Sent instead of the secret by a node that rejects the certificate, so that both ends can say so.
REFUSAL_KEY = "tutti-refusal"

# The name in every coordinator's certificate. Trust comes from the pin, not from DNS.
TLS_NAME = "tutti-coordinator"

HEARTBEAT_SECONDS = 0.5

# Well above the HTTP body limit: one oversized message would end all of a worker's replies.
MAX_MESSAGE_BYTES = 256 << 20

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
