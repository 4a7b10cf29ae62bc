"""Finds a pool's master and sees whether it lives, with short deadlines and without Mooncake's client.

That client holds the GIL while it connects, and waits long for a master or an etcd that is frozen.
"""

import base64
import contextlib
import http.client
import json
import os
import socket

from vllm_ascend_kv.options.mooncake_json import etcd_members, split_master

PROBE_SECONDS = 1.0
CLUSTER_VARIABLE = "MC_STORE_CLUSTER_ID"


def cluster_id() -> str:
    """Tells the pools of one etcd apart. The default is that of the master's `--cluster_id`."""
    return os.environ.get(CLUSTER_VARIABLE) or "mooncake_cluster"


def live_master(address: str) -> str:
    """The HOST:PORT of the master that serves the pool at `address` now. Raises OSError, with the reason, if none does.

    Connecting proves nothing, since a frozen master's kernel still accepts. Only a live one hangs up after we do.
    """
    if members := etcd_members(address):
        address = _leader(members)
    with socket.create_connection(split_master(address), PROBE_SECONDS) as connection:
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)
    return address


def master_answers(address: str) -> bool:
    try:
        live_master(address)
    except OSError:
        return False
    return True


def _leader(members: list[str]) -> str:
    """The master that has won the election, according to the first member of etcd that answers."""
    key, errors = f"mooncake-store/{cluster_id()}/master_view", []
    for member in members:
        try:
            if leader := _read_etcd(member, key):
                split_master(leader)
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError, RecursionError) as error:
            errors.append(f"{member}: {error}")
            continue
        if not leader:
            raise OSError(f"etcd knows no leader of the cluster {cluster_id()!r}")
        return leader
    raise OSError(f"etcd cannot be read ({'; '.join(errors)})")


def _read_etcd(member: str, key: str) -> str:
    """The key's value, or "" if it has none. It uses the JSON gateway on etcd's client port."""
    with contextlib.closing(http.client.HTTPConnection(*split_master(member), timeout=PROBE_SECONDS)) as connection:
        connection.request("POST", "/v3/kv/range", json.dumps({"key": base64.b64encode(key.encode()).decode()}))
        response = connection.getresponse()
        if response.status != 200:
            raise OSError(f"its JSON gateway gave status {response.status}")
        found = json.loads(response.read(1 << 16))
    return base64.b64decode(found["kvs"][0]["value"]).decode() if "kvs" in found else ""
