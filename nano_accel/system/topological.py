"""Orders a directed acyclic graph of any depth, in linear time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

_Vertex = TypeVar("_Vertex")


def postorder(
    roots: Iterable[_Vertex], inputs_of: Callable[[_Vertex], Iterable[_Vertex]]
) -> list[_Vertex]:
    """The roots and all that they depend on, each once, and after its inputs."""
    ordered: dict[_Vertex, None] = {}
    for root in roots:
        if root in ordered:
            continue
        path = [(root, iter(inputs_of(root)))]
        while path:
            for each in path[-1][1]:
                if each not in ordered:
                    path.append((each, iter(inputs_of(each))))
                    break
            else:
                ordered[path.pop()[0]] = None
    return [*ordered]
