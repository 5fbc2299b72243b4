"""Decides when a function's state changes too often for recording to be worth it."""

import logging
import time

# Each of so many changes came before the state had been still for this many seconds, or for this
# many times as long as recording takes.
_MOST_CHANGES, _STILL_SECONDS, _STILL_RECORDINGS = 5, 1.0, 4
_log = logging.getLogger("aiogpu")


class Settling:
    def __init__(self, label: str) -> None:
        self.seconds_to_record = 0.0
        self._label, self._cause = label, ""
        self._changes, self._still_at, self._has_warned = 0, 0.0, False

    @property
    def restless(self) -> str | None:
        """The path of what keeps changing."""
        is_restless = self._changes >= _MOST_CHANGES and time.monotonic() < self._still_at
        return self._cause if is_restless else None

    def note_change(self, cause: str) -> None:
        now = time.monotonic()
        self._changes = self._changes + 1 if now < self._still_at else 1
        self._still_at = now + max(_STILL_SECONDS, _STILL_RECORDINGS * self.seconds_to_record)
        self._cause = cause
        if self._changes < _MOST_CHANGES:
            _log.info("%s is recorded again, since %s has changed", self._label, cause)
        elif not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%s runs without graphs while %s keeps changing. Pass that value as an argument.",
                self._label,
                cause,
            )
