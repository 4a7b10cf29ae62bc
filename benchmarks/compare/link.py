"""A network namespace of the benchmark's own, whose loopback can be slowed to the speed of a link."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time

PARENT_VARIABLE = "BENCHMARK_PARENT_NAMESPACE"
UNSHARE = ["unshare", "--map-root-user", "--net"]


def _namespace():
    return os.readlink("/proc/self/ns/net")


def is_isolated():
    only_loopback = [name for _, name in socket.if_nameindex()] == ["lo"]
    return only_loopback and os.environ.get(PARENT_VARIABLE, _namespace()) != _namespace()


def isolate():
    """Starts this command again in a new namespace, unless it is in one. Returns False if the system allows none."""
    if PARENT_VARIABLE not in os.environ:
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            subprocess.run([*UNSHARE, "ip", "link", "set", "lo", "up"], check=True)
            env = os.environ | {PARENT_VARIABLE: _namespace(), "HF_HUB_OFFLINE": "1"}
            os.execvpe(UNSHARE[0], [*UNSHARE, sys.executable, *sys.orig_argv[1:]], env)
    if is_isolated():
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    return is_isolated()


@contextlib.contextmanager
def limited(bytes_per_second):
    if not is_isolated():
        raise RuntimeError("the link can be limited only inside the benchmark's own network namespace")
    # The queue is long enough to drop nothing.
    shape = ["tbf", "rate", f"{bytes_per_second:.0f}bps", "burst", "256kb", "limit", "64mb"]
    subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *shape], check=True)
    try:
        yield
    finally:
        subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)


def seconds_to_send(nbytes):
    """What a plain socket takes."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as sender:
        start, buffer = time.perf_counter(), bytearray(1 << 20)
        threading.Thread(target=sender.sendall, args=(bytes(nbytes),)).start()
        with server.accept()[0] as receiver:
            while nbytes:
                nbytes -= receiver.recv_into(buffer)
        return time.perf_counter() - start
