"""By default, spans and metrics go to OpenTelemetry's global providers, if the program has set them."""

from outlast.errors import MissingExtra
from outlast.runtime import metrics, tracing

try:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider
except ImportError as error:
    raise MissingExtra("otel") from error

__all__ = ["configure"]


def configure(
    *,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
    capture_content: bool | None = None,
) -> None:
    """Choose providers other than the global ones, and whether spans hold prompts, arguments and results."""
    tracing.settings = tracing.TracingSettings(tracer_provider, capture_content)
    metrics.provider = meter_provider
