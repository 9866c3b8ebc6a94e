"""What the coordinator and both workers of a cache transfer must agree on."""

from tutti_proto.transfer_pb2 import PeerLink

TRANSFER_KEY = "tutti-transfer"
CHUNK_BYTES = 512 << 10
MIN_TRANSFER_TOKENS = 128  # fewer are not worth two connections


def transfer_seconds(link: PeerLink, tokens: int) -> float:
    return (tokens * link.token_bytes + link.checkpoint_bytes) / max(link.bytes_per_second, 1)
