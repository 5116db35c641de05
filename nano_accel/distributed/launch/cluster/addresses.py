"""Identifies this host, and finds the address and interface at which the others can reach it."""

from __future__ import annotations

import ipaddress
import os
import socket
from collections.abc import Iterable
from pathlib import Path

import psutil

from nano_accel.distributed.comm.inter_host import INTERFACE_VARIABLE
from nano_accel.errors import ConfigError

_FAMILIES = socket.AF_INET, socket.AF_INET6


def host() -> str:
    """Equal for two processes only if they can pass memory over an abstract Unix socket."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return f"{socket.gethostname()} process {os.getpid()}"


def towards(others: Iterable[str]) -> str:
    """This host's address on the way to the first of `others` that is not loopback."""
    if chosen := os.environ.get(INTERFACE_VARIABLE):
        found = _interfaces().get(chosen.split(",")[0])
        if not found:
            raise ConfigError(
                f"{INTERFACE_VARIABLE} is {chosen!r}, but no such interface has an address.\n"
                f"Choose among {', '.join(_interfaces())}, or unset it."
            )
        return found[0]
    routes = map(_route, dict.fromkeys(others))
    return next((a for a in routes if a and not ipaddress.ip_address(a).is_loopback), "127.0.0.1")


def interface(address: str) -> str:
    named = (name for name, own in _interfaces().items() if address in own)
    return os.environ.get(INTERFACE_VARIABLE) or next(named)


def listen(address: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)


def _interfaces() -> dict[str, list[str]]:
    return {
        name: [entry.address for entry in entries if entry.family in _FAMILIES]
        for name, entries in psutil.net_if_addrs().items()
    }


def _route(name: str) -> str | None:
    for family, kind, _, _, target in socket.getaddrinfo(name, 9, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)  # sends nothing: it only asks the routing table
                return str(probe.getsockname()[0])
        except OSError:
            continue
    return None
