"""IP:PORT strings, and this host's address as a peer sees it."""

import ipaddress
import re
import socket


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    """The IP and the port. Host names are refused: looking one up would stall every connection of the process."""
    host, _, port = address.rpartition(":")
    # `ipaddress` accepts any text as an IPv6 scope, and ZeroMQ would read some such texts as a second address.
    if not (re.fullmatch(r"[\w.:%\[\]-]+:\d{1,5}", address, re.ASCII) and 0 < int(port) < 65536):
        raise ValueError(f"{address!r} is not IP:PORT")
    return str(ipaddress.ip_address(host.strip("[]"))), int(port)


def local_address_towards(host: str, port: int) -> str:
    """This end of the route to a peer. Nothing is sent, but a host name is looked up, which may block."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)  # Prefers IPv4.
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])
