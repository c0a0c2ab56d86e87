"""The blocking forms of Outlast's functions, for code with no event loop. A session's are under `Session.sync`."""

from outlast import journal, session
from outlast.reports import effects as effect_reports
from outlast.runtime.event_loops import blocking

__all__ = ["complete", "effects", "sessions"]

complete = blocking(session.complete)
"""`outlast.complete`, with the same arguments."""
effects = blocking(effect_reports.effects)
"""`outlast.effects`, with the same arguments."""
sessions = blocking(journal.sessions)
"""`outlast.sessions`, with the same arguments."""
