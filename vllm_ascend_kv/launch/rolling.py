"""Restarts a deployment's engines one at a time, without losing a request."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from vllm_ascend_kv.launch.admin import Instance, ProxyAdmin
from vllm_ascend_kv.launch.supervisor import Service, Supervisor

ROLES = ("prefill", "decode")
REMINDER_SECONDS = 30.0

Steps = Iterator[None]  # Each `yield` waits for the supervisor's next poll.


class RollingRestart:
    """Each engine in turn: wait until the others are up, drain it at the proxy, stop it, and list it again.

    The supervisor starts it anew, as it does any service that exits. No wait has a deadline, since passing one would
    cut an answer or take a second engine out; a long wait says what it is for. `request` may be called from a signal
    handler, and `step` by the supervisor's loop, which goes on restarting whatever dies meanwhile.
    """

    def __init__(self, supervisor: Supervisor, admin: ProxyAdmin, report: Callable[[str], None]) -> None:
        self._supervisor = supervisor
        self._admin = admin
        self._report = report
        self._is_requested = False
        self._steps = self._run()

    def request(self) -> None:
        """During a restart, this asks for another, since the engines already done have not seen what changed."""
        self._is_requested = True

    def step(self) -> None:
        next(self._steps)

    def _run(self) -> Steps:
        while True:
            if self._is_requested:
                self._is_requested = False
                yield from self._restart_all()
            yield

    def _restart_all(self) -> Steps:
        engines = [child.service for child in self._supervisor.children if child.service.role]
        if scarce := [role for role in ROLES if sum(engine.role == role for engine in engines) < 2]:
            flags = " and ".join(f"--{role} 2" for role in scarce)
            self._report(f"Nothing is restarted: another engine must serve meanwhile, which takes at least {flags}.")
            return
        for engine in restart_order(engines):
            yield from self._wait(partial(self._not_up, [other for other in engines if other is not engine]))
            self._report(f"Rolling restart: draining {engine.name}.")
            yield from self._wait(partial(self._drain, engine))
            yield from self._stop(engine)
            yield from self._wait(partial(self._admin.add, engine))
        yield from self._wait(partial(self._not_up, engines))
        self._report("Rolling restart: done.")

    def _wait(self, obstacle: Callable[[], str | None]) -> Steps:
        """Until `obstacle` names nothing to wait for."""
        remind_at = time.monotonic() + REMINDER_SECONDS
        while True:
            try:
                if not (awaited := obstacle()):
                    return
            except ConnectionError as error:
                awaited = f"the proxy ({error})"
            if time.monotonic() >= remind_at:
                self._report(f"Rolling restart: waiting for {awaited}.")
                remind_at = time.monotonic() + REMINDER_SECONDS
            yield

    def _not_up(self, engines: Sequence[Service]) -> str:
        listed = self._admin.instances()
        awaited = []
        for engine in engines:
            instance = listed.get(engine.url) or Instance(engine.url, "not listed at the proxy")
            if instance.state != "up":
                awaited.append(
                    f"{engine.name}, which is {instance.state}" + (instance.detail and f": {instance.detail}")
                )
            elif self._supervisor.child(engine).ready_at is None:  # The proxy's word may be of the run before.
                awaited.append(f"{engine.name}, which is starting")
        return "; ".join(awaited)

    def _drain(self, engine: Service) -> str:
        if not (instance := self._admin.instances().get(engine.url)):
            return ""
        if instance.state != "draining":  # Also if the proxy has restarted, and lists every engine again.
            self._admin.remove(engine)
        return f"the open requests of {engine.name}"

    def _stop(self, engine: Service) -> Steps:
        child = self._supervisor.child(engine)
        child.process.terminate()
        deadline = time.monotonic() + engine.stop_seconds
        while self._supervisor.child(engine) is child:
            if time.monotonic() >= deadline:
                child.kill()
            yield


def restart_order(engines: Sequence[Service]) -> list[Service]:
    """The roles advance in step. If the weights have changed, some P and some D then agree at every moment."""
    by_role = [[engine for engine in engines if engine.role == role] for role in ROLES]
    progress = {engine.name: index / len(peers) for peers in by_role for index, engine in enumerate(peers)}
    return sorted(engines, key=lambda engine: progress[engine.name])
