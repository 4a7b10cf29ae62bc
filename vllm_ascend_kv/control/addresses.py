"""IP:PORT strings, and this host's address as a peer sees it."""

import ipaddress
import re
import socket


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    """Only numeric hosts pass: a name lookup would stall every connection of the process."""
    host, _, port = address.rpartition(":")
    # An IPv6 scope can be any text, and ZeroMQ would find a second address in some.
    if not (re.fullmatch(r"[\w.:%\[\]-]+:\d{1,5}", address, re.ASCII) and 0 < int(port) < 65536):
        raise ValueError(f"{address!r} is not IP:PORT")
    return str(ipaddress.ip_address(host.strip("[]"))), int(port)


def local_address_towards(host: str, port: int) -> str:
    """This end of the route to a peer. Nothing is sent, but a host name is looked up, which may block."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])
