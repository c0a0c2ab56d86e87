"""The runtime's only sources of time of day and of chance. A simulation replaces these two."""

import secrets
from datetime import UTC, datetime


def now() -> datetime:
    return datetime.now(UTC)


def token() -> str:
    return secrets.token_hex(16)
