"""Keeps requests away from an engine that passes its health checks and yet fails them."""

import time

FAULTS_TO_EJECT = 3
FIRST_SECONDS = 10.0
LONGEST_SECONDS = 160.0


class Ejection:
    """One engine's run of faults. When an ejection has passed, the next fault starts one that is twice as long."""

    def __init__(self) -> None:
        self.reason = ""
        self._faults = 0
        self._seconds = 0.0
        self._until = 0.0

    @property
    def is_active(self) -> bool:
        return time.monotonic() < self._until

    def note_fault(self, reason: str, *, conclusive: bool = False) -> float:
        """Returns the seconds of the ejection that this fault starts, or 0."""
        self._faults += FAULTS_TO_EJECT if conclusive else 1
        if self._faults < FAULTS_TO_EJECT or self.is_active:
            return 0
        self._seconds = min(2 * self._seconds or FIRST_SECONDS, LONGEST_SECONDS)
        self.reason, self._until = reason, time.monotonic() + self._seconds
        return self._seconds

    def note_success(self) -> None:
        if not self.is_active:  # An engine that is shutting down still finishes the requests that it has.
            self._faults, self._seconds = 0, 0.0
