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


@contextlib.contextmanager
def within(caller: CallerContext) -> Iterator[None]:
    tag_name, trace_headers = caller
    with contextlib.ExitStack() as stack:
        stack.enter_context(tag(tag_name))
        if trace_headers:
            from opentelemetry import context, propagate

            stack.callback(context.detach, context.attach(propagate.extract(trace_headers)))
        yield
