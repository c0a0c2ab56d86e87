"""Tools that change a PostgreSQL or SQLite database exactly once, through SQLAlchemy."""

from outlast.errors import MissingExtra

try:
    from outlast.sql.database import Database
except ImportError as error:
    raise MissingExtra("sql") from error

__all__ = ["Database"]
