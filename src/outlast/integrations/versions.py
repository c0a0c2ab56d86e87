"""Refusing a release of a host that a plug-in does not fit. Calls could otherwise go unguarded, with no sign of it."""

from collections.abc import Callable, Mapping
from importlib import metadata

from outlast.errors import MissingExtra, UsageError


def require(distribution: str, probes: Mapping[str, Callable[[], object]]) -> None:
    """Each probe shows that one of the host's private names still does what the plug-in needs."""
    for name, probe in probes.items():
        try:
            works = probe()
        except Exception as error:
            raise unknown_host(distribution, name) from error
        if not works:
            raise unknown_host(distribution, name)


def unknown_host(distribution: str, name: str) -> UsageError:
    return UsageError(_refusal(distribution, f"It needs {name}, which is missing or has changed"))


def cannot_import(extra: str, distribution: str, error: ImportError) -> ImportError:
    if isinstance(error, ModuleNotFoundError) and "." not in (error.name or ""):
        return MissingExtra(extra)
    return ImportError(_refusal(distribution, str(error)))


def _refusal(distribution: str, cause: str) -> str:
    installed = next((each.version for each in metadata.distributions(name=distribution)), "as it is installed")
    return (
        f"Outlast's guard does not work with {distribution} {installed}. {cause}. "
        f"Upgrade Outlast, or install the release of {distribution} that its manual names."
    )
