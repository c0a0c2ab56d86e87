"""Journals in PostgreSQL. The files in `migrations` hold the tables and every step that must be atomic."""

from outlast.errors import MissingExtra

try:
    from outlast.journal.postgres.store import PostgresStore
except ImportError as error:
    raise MissingExtra("postgres") from error

__all__ = ["PostgresStore"]
