"""Checks the address and the ports that an engine would listen on."""

import ipaddress
import os
import socket
from collections.abc import Iterator

from vllm_ascend_kv.doctor.findings import Finding
from vllm_ascend_kv.options.connectors import HandoffOptions
from vllm_ascend_kv.options.parsing import OptionError

PORTS_PER_WORKER = 3  # The hand-off's control channel, the mover's, and the transport's own port.
RESERVED = {
    "Mooncake's": range(15000, 17001),
    "Mooncake's Ascend transport's": range(20000, 21601),
    "HCCL's": range(60000, 60016),
}


def check_ports(options: HandoffOptions, workers: int) -> Iterator[Finding]:
    try:
        host = options.address(os.environ.get("VLLM_HOST_IP") or "127.0.0.1")
        _bind(host, 0)
    except (OptionError, OSError) as error:
        remedy = "Set VLLM_HOST_IP, or the option 'host', to an address of this host that its peers can reach."
        yield Finding("problem", "address", f"Engines cannot listen: {error}", remedy)
        return
    if not options.host and not os.environ.get("VLLM_HOST_IP"):
        remedy = "Set VLLM_HOST_IP if peers reach this host on another network."
        yield Finding("note", "address", "Engines will advertise the address of the default route.", remedy)
    elif ipaddress.ip_address(host).is_loopback:
        yield Finding("note", "address", f"{host} serves this host only.", "For peers elsewhere, change VLLM_HOST_IP.")
    else:
        yield Finding("ok", "address", f"Engines will advertise {host}.")

    ports = options.port_range()
    if ports is None:
        yield Finding(
            "ok", "ports", "Free ports are chosen. Behind a firewall, set their range with the option 'ports'."
        )
        return
    free = sum(_is_free(host, port) for port in ports)
    needed = 1 + PORTS_PER_WORKER * workers  # The scheduler takes one.
    summary = f"{free} of the ports {options.ports} are free; an engine at TP {workers} takes up to {needed}."
    if free >= needed:
        yield Finding("ok", "ports", summary)
    else:
        yield Finding("warning" if free > PORTS_PER_WORKER else "problem", "ports", summary, "Widen or move 'ports'.")
    for owner, reserved in RESERVED.items():
        if ports.start < reserved.stop and reserved.start < ports.stop:
            summary = f"The ports {options.ports} overlap {owner}, {reserved.start}-{reserved.stop - 1}."
            yield Finding("warning", "ports", summary, "Move 'ports', for example to 28000-28099.")


def _bind(host: str, port: int) -> None:
    socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()


def _is_free(host: str, port: int) -> bool:
    try:
        _bind(host, port)
    except OSError:
        return False
    return True
