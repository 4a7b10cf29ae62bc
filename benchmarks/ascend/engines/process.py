"""An object in a forked process."""

import ctypes
import gc
import os
import signal
import time
import traceback
from collections import deque
from multiprocessing.connection import wait

from benchmarks.ascend.board import FORK

_PR_SET_PDEATHSIG, _PR_SET_TIMERSLACK = 1, 29


class Failed(Exception):
    """A contender raised, gave a wrong result or died."""


class TooSlow(Failed):
    """A contender did not finish in time."""


class Remote:
    """Calls `make(send)` in a child, and then that object's methods. With `send` a method can answer in parts."""

    def __init__(self, make):
        self._pipe, theirs = FORK.Pipe()
        self._answers, self.pid = deque(), os.fork()
        if not self.pid:
            _serve(make, theirs)
        theirs.close()

    def send(self, method, *args, **kwargs):
        self._pipe.send((method, args, kwargs))

    def receive(self, seconds=None, watching=()):
        """The next answer. Raises what this object fails with, or meanwhile any of `watching`."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while not self._answers:
            remotes = {remote._pipe: remote for remote in (self, *watching)}
            if not (ready := wait(remotes, None if deadline is None else max(deadline - time.monotonic(), 0))):
                raise TooSlow("no answer in time")
            for pipe in ready:
                remotes[pipe]._take()
        return self._answers.popleft()

    def _take(self):
        try:
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise Failed("a process died") from None
        if isinstance(answer, Failed):
            raise answer
        self._answers.append(answer)

    def close(self):
        """Its own children die with it."""
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        self._pipe.close()


def _serve(make, pipe):
    try:
        libc = ctypes.CDLL(None)
        libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        libc.prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1))  # Or each modelled wait would be 50 µs longer.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        os.dup2(2, 1)  # vLLM logs to the output, which is the report's.
        served = make(pipe.send)
        gc.freeze()  # As vLLM does once it has started.
        while True:
            method, args, kwargs = pipe.recv()
            pipe.send(getattr(served, method)(*args, **kwargs))
    except Failed as error:
        pipe.send(error)
    except BaseException:
        pipe.send(Failed(traceback.format_exc()))
    finally:
        os._exit(1)
