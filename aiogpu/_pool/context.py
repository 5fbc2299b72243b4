"""What a call takes along from its caller's context: the tag, and the OpenTelemetry span."""

import contextlib
from collections.abc import Iterator

from aiogpu._tags import current_name, tag

# A plain tuple, since it is pickled with every call.
CallerContext = tuple[str | None, dict[str, str]]


def read_context(with_span: bool) -> CallerContext:
    trace_headers: dict[str, str] = {}
    if with_span:
        from opentelemetry import propagate

        propagate.inject(trace_headers)
    return current_name(), trace_headers


def within(caller: CallerContext) -> contextlib.AbstractContextManager[None]:
    tag_name, trace_headers = caller
    return _within_span(tag_name, trace_headers) if trace_headers else tag(tag_name)


@contextlib.contextmanager
def _within_span(tag_name: str | None, trace_headers: dict[str, str]) -> Iterator[None]:
    from opentelemetry import context, propagate

    token = context.attach(propagate.extract(trace_headers))
    try:
        with tag(tag_name):
            yield
    finally:
        context.detach(token)
