"""An OpenTelemetry span for each operation. Imported only if a runtime asks for spans."""

import time
from typing import Any

from aiogpu._errors import AiogpuError, ArgumentError
from aiogpu._loops.asyncio_loop import LaunchFuture
from aiogpu._loops.loop import listen
from aiogpu._pump import Ticket
from aiogpu._stats import is_internal, timing_of

try:
    from opentelemetry import trace
except ImportError as error:
    raise AiogpuError(
        "Runtime: spans needs OpenTelemetry. Run `pip install opentelemetry-api`."
    ) from error


class Spans:
    """An observer of an engine. It runs in the submitter's context, which has the parent span."""

    def __init__(self, provider: object, device: str) -> None:
        if not (provider is True or isinstance(provider, trace.TracerProvider)):
            raise ArgumentError(
                f"Runtime: spans is {provider!r}. Pass True, or an OpenTelemetry TracerProvider."
            )
        chosen = provider if isinstance(provider, trace.TracerProvider) else None
        self._tracer = trace.get_tracer("aiogpu", tracer_provider=chosen)
        self._attributes = {"aiogpu.device": device}

    def __call__(self, future: LaunchFuture[Any]) -> None:
        ticket, start = future._ticket, time.time_ns()
        if not is_internal(ticket.label):
            span = self._tracer.start_span(
                ticket.label, attributes=self._attributes, start_time=start
            )
            if span.is_recording():
                listen(ticket, lambda _: _end(span, ticket, start))


def _end(span: trace.Span, ticket: Ticket, start: int) -> None:
    timing, stream = timing_of(ticket), ticket.progress[-1]
    span.set_attributes(
        {
            "aiogpu.state": ticket.state,
            "aiogpu.cancelled": ticket.cancel_requested,
            "aiogpu.queue_time": timing.queued,
        }
    )
    if timing.device is not None:
        span.set_attribute("aiogpu.device_time", timing.device)
    if ticket.tag:
        span.set_attribute("aiogpu.tag", ticket.tag)
    if stream >= 0:
        span.set_attribute("aiogpu.stream", stream)
    if ticket.state == "failed":
        span.set_attribute("error.type", ticket.cause.name.lower())
        span.set_status(trace.StatusCode.ERROR)
    # When the work ended, however late a busy loop hears of it.
    span.end(start + int(timing.total * 1e9))
