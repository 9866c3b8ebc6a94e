"""What one request may hold. `docs/apis.md` states these."""

from coordinator.errors import ApiError

MAX_HEAD_BYTES = 64 * 1024
MIN_BODY_BYTES_PER_SECOND = 1024
MAX_BODY_BYTES = 32 * 1024 * 1024
MAX_NESTING = 128
MAX_CONTAINERS = 500_000
MAX_KEYS = 300_000
MAX_VALUES = 2_000_000
MAX_MODEL_NAME = 1024
MAX_MESSAGES = 20_000
MAX_CALLS = 20_000
MAX_ATTACHMENTS = 10_000
# Older attachments than these become notes.
MAX_ATTACHMENTS_READ = 100
MAX_DOWNLOAD_BYTES = 32 * 1024 * 1024
MAX_TOTAL_ATTACHMENT_BYTES = 48 * 1024 * 1024
MAX_ATTACHMENT_SECONDS = 120
MAX_TOOLS = 1024
MAX_TOOL_NAME = 256
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_CHOICES = 64
# Each choice holds its own copy of the request.
MAX_COPIED_BYTES = 4 * MAX_BODY_BYTES
MAX_COPIED_ENTRIES = 100_000
MAX_STORED_BYTES_READ = 4 * MAX_BODY_BYTES
MAX_TOP_LOGPROBS = 20
MAX_EMBEDDING_INPUTS = 2048
UINT32_MAX = 2**32 - 1


class ByteBudget:
    """Counts what a request refers to or repeats, before any of it is copied."""

    def __init__(self, what: str, cure: str, limit: int = MAX_BODY_BYTES) -> None:
        self._problem = f"{what} would take over {limit >> 20} MiB. {cure}"
        self._limit = limit
        self.spent = 0

    def spend(self, size: int, field: str) -> None:
        self.spent += size
        if self.spent > self._limit:
            raise ApiError(413, f"{field}: {self._problem}", field=field, code="request_too_large")
