"""Turns what a library raised during a capture into its cause, the user's line and a remedy."""

import contextlib
import re
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from aiogpu._capture.signature import Signature
from aiogpu._devices.graphs import is_users_frame
from aiogpu._errors import AiogpuError, CaptureError

_OR_EAGER = "or pass eager=True"
_CAUSES = (
    (
        r"OutOfMemory|MemoryError|out of memory|OUT_OF_MEMORY",
        "the device ran out of memory. Lower max_batch, lengths or copies, or free some arrays",
    ),
    (
        r"generator not in capture mode|cuRAND API",
        "it draws random numbers, which every replay would repeat. Turn dropout off with "
        f"model.eval(), pass the numbers in as an argument, {_OR_EAGER}",
    ),
    (
        r"calling cu\w+ API during stream capture",
        "CuPy refuses to capture calls of cuBLAS and its like, such as a @ b. Use "
        "cupy.from_dlpack(torch.from_dlpack(a) @ torch.from_dlpack(b)), or "
        f"(a[..., None] * b).sum(-2) for small matrices, {_OR_EAGER}",
    ),
    (
        r"H2D transfers|between CPU and CUDA tensors",
        "it copies between the host and the device. Put constants on the device beforehand, and "
        f"leave results there, {_OR_EAGER}",
    ),
    (
        r"not permitted when stream is capturing|D2H transfers|HostRead",
        "it waits for the device, as .item(), .get(), an `if` on an array and a shape that depends "
        f"on data all do. Keep the value on the device, as with where(), {_OR_EAGER}",
    ),
    (
        r"(?i)capture_?(unjoined|isolation|implicit|merge)",
        "some of its work is on another stream, which the current stream does not lead to and then "
        f"wait for. Keep to the current stream, {_OR_EAGER}",
    ),
)


@contextlib.contextmanager
def explaining(signature: Signature, arguments: Sequence[Any]) -> Iterator[None]:
    try:
        yield
    except AiogpuError:
        raise
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        shapes = ", ".join(str(tuple(each.shape)) for each in arguments)
        unknown = (
            f"it failed for arguments shaped {shapes}, with {text.splitlines()[0].rstrip('.')}. "
            f"{_padding(signature)}Make it take every size that max_batch, lengths and axes allow, "
            f"{_OR_EAGER}"
        )
        reason = next((cause for pattern, cause in _CAUSES if re.search(pattern, text)), unknown)
        message = f"{signature.label}: {reason}.{_users_line(error)}"
        traceback.clear_frames(error.__traceback__)  # which hold the capture's memory
        raise CaptureError(message) from error


def _padding(signature: Signature) -> str:
    padded = "; ".join(map(signature.describe_axis, signature.padded_axes))
    return padded and f"These are padded: {padded}. To pad fewer, name them in axes=. "


def _users_line(error: BaseException) -> str:
    frames = [each for each in traceback.walk_tb(error.__traceback__) if is_users_frame(each[0])]
    if not frames:
        return ""
    (line,) = traceback.StackSummary.extract(iter(frames[-1:]))
    return f" It happened at {line.filename}:{line.lineno}" + (
        f": {line.line}" if line.line else "."
    )
