"""Turns what a library raised during a capture into its cause, the user's line and a remedy."""

import contextlib
import re
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from aiogpu._capture.signature import Signature
from aiogpu._errors import AiogpuError, CaptureError
from aiogpu._libraries.frames import location
from aiogpu._libraries.library import Unrecordable
from aiogpu._program.compiling import toolkit

_OR_EAGER = "or pass eager=True"
_CAUSES = (
    (
        r"OutOfMemory|MemoryError|out of memory|OUT_OF_MEMORY",
        "the device ran out of memory. Lower max_batch, lengths or copies, or free some arrays",
    ),
    (
        r"generator not in capture mode|RNG op during graph capture|cuRAND API",
        "it draws random numbers, which every replay would repeat. Turn dropout off with "
        'model.eval(), make noise from a seed that each call passes (see "Random numbers" in the '
        f"manual), {_OR_EAGER}",
    ),
    (
        r"cudagraph_trees",
        'it was compiled with mode="reduce-overhead" or "max-autotune", which make graphs of their '
        'own. Compile it with the default mode or with "max-autotune-no-cudagraphs"',
    ),
    (
        r"calling cu\w+ API during stream capture",
        "CuPy refuses to record that routine. Of its libraries, it records only FFTs and matrix "
        f"products. Use PyTorch's routine, {_OR_EAGER}",
    ),
    (
        r"H2D transfers|between CPU and CUDA tensors",
        "it copies between the host and the device. Pass those values as an argument, and leave "
        f"results on the device, {_OR_EAGER}",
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
        if toolkit.lacks_library(error):  # `run` adds the remedy
            raise
        text = f"{type(error).__name__}: {error}"
        shapes = ", ".join(str(tuple(each.shape)) for each in arguments)
        unknown = (
            f"it failed for arguments shaped {shapes}, with {text.splitlines()[0].rstrip('.')}. "
            f"{_padding(signature)}Make it take every size that max_batch, lengths and axes allow, "
            f"{_OR_EAGER}"
        )
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        evidence = " ".join([text, *(str(frame.f_globals.get("__name__")) for frame, _ in frames)])
        causes = (cause for pattern, cause in _CAUSES if re.search(pattern, evidence))
        reason = (
            f"{error}, {_OR_EAGER}" if isinstance(error, Unrecordable) else next(causes, unknown)
        )
        message = f"{signature.label}: {reason}.{location(frames)}"
        traceback.clear_frames(error.__traceback__)  # which hold the capture's memory
        raise CaptureError(message) from error


def _padding(signature: Signature) -> str:
    if signature.packer is not None:
        return f"Its packed rows may have {signature.packer.longest} positions, which is longest=. "
    padded = "; ".join(map(signature.describe_axis, signature.padded_axes))
    return padded and f"These are padded: {padded}. To pad fewer, name them in axes=. "
