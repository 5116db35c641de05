"""Hosts made of network namespaces, joined by veth pairs, with no route out. It needs root."""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any


class Unavailable(Exception):
    """This machine, or this user, can't make network namespaces."""


def _ip(*words: str) -> str:
    try:
        return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout
    except OSError as error:
        raise Unavailable(f"`ip`, from iproute2, does not run: {error}") from error
    except subprocess.CalledProcessError as error:
        raise Unavailable(f"`ip {' '.join(words)}` says: {error.stderr.strip()}") from error


class Host:
    interface = "eth0"

    def __init__(self, name: str, address: str, cores: Sequence[int]) -> None:
        self.name, self.address, self.cores = name, address, cores
        self._started: list[subprocess.Popen[str]] = []

    def start(self, command: Sequence[Any], **options: Any) -> subprocess.Popen[str]:
        pin = ["taskset", "-c", ",".join(map(str, self.cores))]
        words = ["ip", "netns", "exec", self.name, *pin, *map(str, command)]
        options = {"stdin": subprocess.DEVNULL, "text": True, "start_new_session": True, **options}
        self._started.append(subprocess.Popen(words, **options))
        return self._started[-1]

    def plug(self, state: bool) -> None:
        _ip("-n", self.name, "link", "set", self.interface, "up" if state else "down")

    def lose_power(self) -> None:
        """The cable goes first, so the others hear nothing: no socket is seen to close."""
        self.plug(False)
        self.kill()

    def pids(self) -> list[int]:
        """Only what `start` has started, and its children, can be in this namespace."""
        return list(map(int, _ip("netns", "pids", self.name).split()))

    def kill(self) -> None:
        while pids := self.pids():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        while self._started:
            with self._started.pop() as process:
                process.kill()


@contextlib.contextmanager
def two_hosts() -> Iterator[list[Host]]:
    """Each has half of the cores."""
    if not hasattr(os, "sched_getaffinity"):
        raise Unavailable("only Linux has network namespaces")
    cores, tag = sorted(os.sched_getaffinity(0)), secrets.token_hex(4)
    half = max(len(cores) // 2, 1)
    hosts = [
        Host(f"nano-{tag}-0", "10.77.0.1", cores[:half]),
        Host(f"nano-{tag}-1", "10.77.0.2", cores[-half:]),
    ]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            _ip("netns", "add", host.name)
            stack.callback(_ip, "netns", "delete", host.name)
            stack.callback(host.kill)
        near, far = (["name", host.interface, "netns", host.name] for host in hosts)
        _ip("link", "add", *near, "type", "veth", "peer", *far)
        for host in hosts:
            _ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", host.interface)
            _ip("-n", host.name, "link", "set", "lo", "up")
            host.plug(True)
        yield hosts
