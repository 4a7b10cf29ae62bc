"""Finds everything that a command started, wherever it ended up in the process tree."""

import contextlib
import os
import subprocess
import tempfile

import psutil

from harness.serving.evidence import eventually


def wait_until(condition, seconds=120):
    return eventually(condition, seconds)


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Command:
    """A command that runs as a child process.

    Runs in a session of its own. Leaving the block kills whatever is left of that session.
    """

    def __init__(self, *arguments, env=None, cwd=None):
        self._seen = set()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed on exit)
        self.process = subprocess.Popen(
            arguments,
            env={**os.environ, **(env or {})},
            cwd=cwd,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def output(self):
        return os.pread(self._output.fileno(), 2**24, 0).decode(errors="replace")

    def wait_for_output(self, text, count=1, seconds=600):
        wait_until(lambda: self.output().count(text) >= count or self.process.poll() is not None, seconds)
        assert self.output().count(text) >= count, f"the command ended without printing {text!r}"

    def processes(self):
        """The live members of the session, and their descendants, which may have sessions of their own."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if self.process.pid == os.getsid(process.pid):
                    self._seen.update([process, *process.children(recursive=True)])
        return [process for process in self._seen if _is_alive(process)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        print(self.output())
        self._output.close()
