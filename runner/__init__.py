"""A node: models, prompts, generation and the engines that run them."""

import os

# gRPC reads these once, so they must precede its import.
# Its fork handlers can abort a worker between fork and exec.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
# Its own resolver knows nothing of mDNS, by which a Mac is `mini.local`.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
