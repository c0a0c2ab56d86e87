"""Tracing settings. By default, spans go to OpenTelemetry's global provider, if the program has set one."""

from outlast.errors import MissingExtra
from outlast.runtime import tracing

try:
    from opentelemetry.trace import TracerProvider
except ImportError as error:
    raise MissingExtra("otel") from error

__all__ = ["configure"]


def configure(*, tracer_provider: TracerProvider | None = None, capture_content: bool | None = None) -> None:
    """Choose a provider other than the global one, and whether spans hold prompts, arguments and results."""
    tracing.settings = tracing.TracingSettings(tracer_provider, capture_content)
