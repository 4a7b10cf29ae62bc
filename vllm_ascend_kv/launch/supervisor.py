"""Runs services so that no process outlives us, however we end."""

import contextlib
import http.client
import os
import re
import shlex
import signal
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

POLL_SECONDS = 0.2
LONGEST_RESTART_DELAY_SECONDS = 60.0

# A shell that leads a service's process group, and kills the group when its standard input closes. The kernel closes
# our end of that pipe however we end, even by SIGKILL.
_GUARD = ("/bin/sh", "-c", "trap '' TERM HUP INT; read _; kill -KILL 0")
_EXCEPTION = re.compile(r"\b[\w.]*(?:Error|Exception): .*")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class LaunchError(Exception):
    """A deployment cannot start or go on. The message is for the user."""


@dataclass(frozen=True)
class Service:
    """A command to run, and how to tell that it is ready."""

    name: str
    command: Sequence[str]
    port: int
    host: str = "127.0.0.1"
    env: Mapping[str, str] = field(default_factory=dict)
    health_route: str | None = "/health"  # Without one, it is ready when it accepts a connection.
    stop_seconds: float = 10.0  # How long it has between SIGTERM and SIGKILL.
    role: str = ""  # An engine's: "prefill" or "decode".

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

    def shell_line(self) -> str:
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " ".join([*settings, shlex.join(self.command)])

    def answers(self) -> bool:
        try:
            with contextlib.closing(http.client.HTTPConnection(self.host, self.port, timeout=2)) as connection:
                connection.connect()
                if self.health_route is None:
                    return True
                connection.request("GET", self.health_route)
                return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


OnLine = Callable[[Service, str], None]


class Child:
    """One run of a service, in a process group of its own.

    A thread of its own reads the output, fills `last_lines` and calls `on_line`. Only the supervisor's thread may call
    the methods.
    """

    def __init__(self, service: Service, env: Mapping[str, str], on_line: OnLine) -> None:
        self.service = service
        self.started_at = time.monotonic()
        self.ready_at: float | None = None
        self.last_lines: deque[str] = deque(maxlen=1000)
        self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
        self.process = subprocess.Popen(
            service.command,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **env, **service.env},
            process_group=self._guard.pid,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        self._reader = threading.Thread(target=self._read, args=(on_line,), daemon=True)
        self._reader.start()

    def check_ready(self) -> bool:
        if self.ready_at is None and self.service.answers():
            self.ready_at = time.monotonic()
        return self.ready_at is not None

    def ending(self) -> str:
        code = self.process.returncode
        return f"{self.service.name} " + (f"was killed by signal {-code}" if code < 0 else f"exited with status {code}")

    def post_mortem(self) -> str:
        """vLLM prints the cause of a failure several tracebacks before its end, so the exceptions are repeated."""
        exceptions = dict.fromkeys(_EXCEPTION.findall("\n".join(self.last_lines)))
        summary = f"{self.ending()}; its last lines are above." + (" It reported:" if exceptions else "")
        return "\n".join([*list(self.last_lines)[-40:], "", summary, *(f"  {line}" for line in exceptions)])

    def kill(self) -> None:
        """Ends the whole group, since vLLM's workers can outlive its server."""
        assert self._guard.stdin
        if self._guard.returncode is None:  # Until the guard is reaped, no other group can have its id.
            os.killpg(self._guard.pid, signal.SIGKILL)
        self._guard.stdin.close()
        self._guard.wait()
        self.process.wait()
        self._reader.join(5)  # The output ends when the last process of the group has.

    def _read(self, on_line: OnLine) -> None:
        assert self.process.stdout
        with self.process.stdout:
            for line in self.process.stdout:
                self.last_lines.append(line.rstrip())
                with contextlib.suppress(OSError, ValueError):  # A closed terminal must not block the service.
                    on_line(self.service, line.rstrip())


class Supervisor:
    """Starts services, watches them, and stops them all when its `with` block ends.

    Inside the block, SIGTERM and SIGHUP raise `KeyboardInterrupt` as Ctrl-C does, so it is for the main thread only.
    `on_line` is called on each child's reader thread.
    """

    def __init__(self, on_line: OnLine = lambda service, line: None, env: Mapping[str, str] | None = None) -> None:
        self.children: list[Child] = []
        self._on_line = on_line
        self._env = env or {}
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respects nohup.
                self.on_signal(number, signal.default_int_handler)
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            try:
                for child in reversed(self.children):
                    if child.service.stop_seconds and child.ready_at is not None:
                        child.process.terminate()
                        with contextlib.suppress(subprocess.TimeoutExpired):
                            child.process.wait(child.service.stop_seconds)
            finally:  # A second Ctrl-C leads straight here.
                for child in self.children:
                    child.kill()

    def on_signal(self, number: signal.Signals, handler: Callable[..., object]) -> None:
        """Until the block ends."""
        previous_handler = signal.signal(number, handler)
        self._cleanup.callback(signal.signal, number, previous_handler)

    def reserve_port(self) -> int:
        """A free port that a service can listen on, and that the kernel meanwhile gives to nobody else."""
        placeholder = self._cleanup.enter_context(socket.socket())
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind(("127.0.0.1", 0))
        return int(placeholder.getsockname()[1])

    def start(self, service: Service) -> None:
        self.children.append(Child(service, self._env, self._on_line))

    def child(self, service: Service) -> Child:
        """The service's latest run."""
        return next(child for child in self.children if child.service is service)

    def wait_until_ready(self) -> None:
        while True:
            ready = [child.check_ready() for child in self.children]
            self.raise_if_any_exited()
            if all(ready):
                return
            time.sleep(POLL_SECONDS)

    def raise_if_any_exited(self) -> None:
        for child in self.children:
            if child.process.poll() is not None:
                child.kill()
                raise LaunchError(child.post_mortem())

    def restart_forever(self, report: Callable[[str], None], each_poll: Callable[[], None] = lambda: None) -> None:
        """Restart every service that exits. One that keeps failing to start waits twice as long each time."""
        delays: dict[int, float] = {}
        due: dict[int, float] = {}
        while True:
            for index, child in enumerate(self.children):
                if child.process.poll() is None:
                    child.check_ready()
                elif index not in due:
                    child.kill()
                    doubled = min(2 * delays.get(index, 1), LONGEST_RESTART_DELAY_SECONDS)
                    delays[index] = doubled if child.ready_at is None else 1
                    due[index] = time.monotonic() + delays[index]
                    report(f"{child.ending()}; it restarts in {delays[index]:g} s.")
                elif time.monotonic() >= due[index]:
                    del due[index]
                    self.children[index] = Child(child.service, self._env, self._on_line)
            each_poll()
            time.sleep(POLL_SECONDS)
