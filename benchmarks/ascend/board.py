"""What the processes of a deployment share: the link's clock, and the signal that starts P's layers."""

import ctypes
import multiprocessing
import os

from benchmarks.ascend.costs import ALL_LINKS

FORK = multiprocessing.get_context("fork")
FIRST_PORT = 15000


class _State(ctypes.Structure):
    """The part in shared memory."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("link", "bytes", "runs", "members")),
        *((name, ctypes.c_double) for name in ("idle_at", "busy_seconds", "start")),
        ("pids", ctypes.c_int64 * 64),
    )


class Board:
    """Made before the processes are forked."""

    def __init__(self):
        self.owner = os.getpid()
        self.reset()

    def reset(self):
        """For a new deployment, since a process that was killed may have held a lock."""
        self.state, self._lock = FORK.RawValue(_State), FORK.Lock()
        self.arrived, self.released = FORK.Semaphore(0), FORK.Semaphore(0)

    @property
    def link(self):
        return ALL_LINKS[self.state.link]

    def begin(self, link):
        self.state.link = ALL_LINKS.index(link)
        self.state.bytes = self.state.runs = self.state.busy_seconds = 0

    def carry(self, lengths, now):
        """Every run passes through D's one card, so transfers take turns. Returns when this one ends."""
        seconds, nbytes, state = self.link.seconds(lengths), int(lengths.sum()), self.state
        with self._lock:
            state.idle_at = max(now, state.idle_at) + seconds
            state.busy_seconds += seconds
            state.bytes += nbytes
            state.runs += len(lengths)
            return state.idle_at

    def join(self, pid):
        """Returns the port that names this process."""
        with self._lock:
            self.state.pids[self.state.members] = pid
            self.state.members += 1
            return FIRST_PORT + self.state.members - 1

    def pid_at(self, port):
        return self.state.pids[port - FIRST_PORT]
