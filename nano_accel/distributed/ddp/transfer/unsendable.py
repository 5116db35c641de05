"""Says which object could not be pickled, where it is, and what to do about it."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from typing import Any

from nano_accel.system import object_graph

Roots = Iterable[tuple[str, Any]]


def path_of(target: Any, roots: Roots) -> str | None:
    return next(
        (path for path, node in object_graph.walk(roots, lambda _: True) if node is target), None
    )


def explain(error: Exception, culprit: Any, roots: Roots, returning: bool = False) -> str:
    way = "back from a worker" if returning else "to a worker"
    if isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError):
        return (
            f"{_deepest(roots)} is nested too deeply to be sent {way}.\n"
            "Flatten it, or raise the limit with sys.setrecursionlimit."
        )
    name = type(culprit).__qualname__
    if isinstance(culprit, io.IOBase):
        what, why, fix = "an open file", "", "Open it inside the function, or pass its path."
    elif isinstance(culprit, Iterator):
        what, why = f"an iterator ({name})", ""
        fix = "Pass the list or loader that it reads, and call iter() inside the function."
    else:
        what, why = f"a {name}", f" ({error})"
        fix = "Make it inside the function, or keep it out of the function's reach."
    if returning:
        fix = "Return plain data in its place. The function's other changes have been kept."
    path = path_of(culprit, roots) or "something that the function uses"
    return f"{path} is {what}, which can't be sent {way}{why}.\n{fix}"


def _deepest(roots: Roots) -> str:
    def longest_path(root: tuple[str, Any]) -> int:
        return max((len(path) for path, _ in object_graph.walk([root], lambda _: True)), default=0)

    return max(roots, key=longest_path)[0]
