"""Print new secrets for one cluster, as the `.env` that Compose and Kubernetes both read."""

import secrets
import tempfile
from pathlib import Path

import msgspec

from coordinator.security.secrets import ensure_secrets

with tempfile.TemporaryDirectory() as home:
    made, _ = ensure_secrets(Path(home))

# No value is quoted: kubectl would keep the quotes.
print(f"API_KEY={made.api_key}")
print(f"ADMIN_KEY={made.admin_key}")
print(f"JOIN_TOKEN={made.join_token.encode()}")
print(f"REDIS_PASSWORD={secrets.token_hex(24)}")
print(f"GRAFANA_PASSWORD={secrets.token_hex(12)}")
print(f"SECRETS_JSON={msgspec.json.encode(made).decode()}")
