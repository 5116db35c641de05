"""Write-back: finds what a call changed in worker 0, and changes the caller's objects to match."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle

from nano_accel.distributed.ddp.transfer import native_state, parts, pickling, unsendable
from nano_accel.distributed.ddp.transfer.arena import Arena
from nano_accel.distributed.ddp.transfer.messages import Results
from nano_accel.distributed.ddp.transfer.pickling import Pickler, ReturnPickler, Table, Unpickler
from nano_accel.distributed.ddp.transfer.spans import Incoming, Outgoing
from nano_accel.engine.job import Job
from nano_accel.report import Report
from nano_accel.system import object_graph, random_state, snapshot, torch_private
from nano_accel.system.snapshot import Change, Names, Snapshot

_NAMED = ("attributes", "class", "globals")
# Each instance that chooses its own state, with the names of some of its attributes.
Copied = list[tuple[Any, list[str]]]


class _Effects(NamedTuple):
    changes: list[Change]
    written: list[Tensor]
    generators: random_state.States
    next_hook_id: int
    report: Report
    parts: parts.Parts


def copied_attributes(pickler: Pickler, table: Table) -> Copied:
    """The attributes that a `__getstate__` has sent as copies, or has left to be rebuilt."""
    sent = set(map(id, table.values())) if pickler.self_pickling else set()
    return [(owner, _attributes_outside(sent, owner)) for owner in pickler.self_pickling]


def _attributes_outside(ids: Container[int], owner: Any) -> list[str]:
    held = object_graph.attributes(owner).items()
    return [name for name, v in held if type(v) not in object_graph.ATOMS and id(v) not in ids]


class ChangeTracker:
    """Worker 0's snapshot of the objects as they arrived, from which it finds the changes."""

    def __init__(self, unpickler: Unpickler, copied: Copied) -> None:
        assert unpickler.incoming is not None
        self._incoming, self._numbers = unpickler.incoming, unpickler.numbers()
        arrivals = list(unpickler.arrivals())
        self._snapshot = Snapshot([*arrivals, *unpickler.overlay.watched()])
        self._versions = _versions(arrivals)
        self._natives = native_state.NativeStates(arrivals, self._numbers)
        self._replaced: set[int] = set()
        # The caller has no counterpart to change in place, so these are replaced if they change.
        self._copies = []
        self._self_pickling = {id(owner) for owner, _ in copied}
        for owner, names in copied:
            # A `__setstate__` may make copies too.
            for name in dict.fromkeys([*names, *_attributes_outside(self._numbers, owner)]):
                start = [(name, object_graph.attributes(owner).get(name))]
                parts = [part for _, part in object_graph.walk(start, _is_data)]
                self._copies.append((owner, name, Snapshot(parts), _versions(parts)))

    def results(self, job: Job, value: Any, roots: unsendable.Roots, arena: Arena) -> Results:
        for storage in self._incoming.settle():
            del self._numbers[id(storage)]
        refusal, left_out = None, list[str]()
        effects = _Effects(
            [*self._changes(), *self._replacements(roots, left_out)],
            _written(self._versions),
            random_state.get(),
            RemovableHandle.next_id,
            job.report,
            job.parts or {},
        )
        try:
            pickled, outgoing = self._pickle(effects, value, job)
        except Exception:
            refusal = self._refusal(value, [("the return value", value)])
            effects = effects._replace(changes=list(self._sendable(effects, roots, left_out)))
            pickled, outgoing = self._pickle(effects, None if refusal else value, job)
        patches = self._incoming.pack_changes(arena)
        spans = outgoing.pack(arena, sum(patch.length for patch in patches), reuse=False)
        return Results(pickled, spans, patches, refusal, left_out, bool(job.parts))

    def _changes(self) -> list[Change]:
        changes = [change._replace(old=None) for change in self._snapshot.changes()]
        for owner, name, before, versions in self._copies:
            if (before.changes() or _written(versions)) and name in object_graph.attributes(owner):
                new = {name: object_graph.attributes(owner)[name]}
                changes.append(Change(owner, "attributes", None, new))
        # A gradient is only accepted once both tensors have their final shape and dtype.
        return sorted(changes, key=lambda change: change.aspect != "data")

    def _replacements(self, roots: unsendable.Roots, left_out: list[str]) -> list[Change]:
        """Binds a new object wherever a name leads to an extension object that has changed."""
        changed = self._natives.changed()
        changes = self._snapshot.bindings(changed) if changed else []
        named = {id(value) for change in changes for value in change.new.values()}
        self._replaced = set(changed)
        if unnamed := changed.keys() - named:  # most are inside another, and go back with it
            for path, node in object_graph.walk(roots, lambda _: True):
                if id(node) in unnamed:
                    self._replaced.remove(id(node))
                    left_out.append(
                        f"The function changed {path}, a {type(node).__name__}, whose state can't "
                        "be set in place, so the caller keeps the old one. Keep it in an "
                        "attribute or a global."
                    )
        return changes

    def _pickle(self, effects: _Effects, value: Any, job: Job) -> tuple[bytes, Outgoing]:
        outgoing = Outgoing()
        pickler = ReturnPickler(self._numbers, outgoing, self._incoming, self._replaced)
        pickler.dump(effects)
        pickler.dump(value)
        made_here = any(id(owner) not in self._numbers for owner in job.notes)
        returned = pickler.memo.copy() if made_here else {}
        pickler.dump(
            {o: n for o, n in job.notes.items() if id(o) in self._numbers or id(o) in returned}
        )
        return pickler.file.getvalue(), outgoing

    def _refusal(self, value: Any, roots: unsendable.Roots) -> str | None:
        pickler = ReturnPickler(self._numbers, Outgoing(), self._incoming, self._replaced)
        try:
            pickler.dump(value)
        except Exception as error:
            return unsendable.explain(error, pickler.latest, roots, returning=True)
        return None

    def _sendable(
        self, effects: _Effects, roots: unsendable.Roots, left_out: list[str]
    ) -> Iterator[Change]:
        for change in effects.changes:
            named = change.aspect in _NAMED
            for name, new in change.new.items() if named else [(None, change.new)]:
                if self._refusal(new, [("", None)]) is None:
                    yield change._replace(new={name: new}) if named else change
                elif not self._pickles_without_it(change.owner):
                    left_out.append(_why_left_out(change.owner, name, roots))

    def _pickles_without_it(self, owner: Any) -> bool:
        """What an object leaves out of its own pickle, such as a cache, is no loss."""
        with contextlib.suppress(Exception):
            if id(owner) in self._self_pickling:
                return self._refusal(native_state.reduce(owner), [("", None)]) is None
        return False


def _why_left_out(owner: Any, name: str | None, roots: unsendable.Roots) -> str:
    if isinstance(owner, Names):
        path = f"global {name!r}"
    else:
        path = unsendable.path_of(owner, roots) or type(owner).__name__
        if isinstance(owner, DataLoader) and name == torch_private.LOADER_ITERATOR:
            return (
                f"The persistent processes of {path} end with each call. Starting them again draws "
                "a seed, so later calls shuffle differently from plain ones. Put the loop over "
                "epochs inside the function, or use persistent_workers=False."
            )
        path += f".{name}" if name else ""
    return (
        f"The function changed {path} to something that can't be sent back from a worker, so the "
        "caller keeps the old value. Use a local variable for it."
    )


def _is_data(value: Any) -> bool:
    return not callable(value) or isinstance(value, torch.nn.Module)


def _versions(objects: list[Any]) -> list[tuple[Tensor, int]]:
    tensors = (each for each in objects if isinstance(each, Tensor))
    return [(t, torch_private.version(t)) for t in tensors if not torch.nn.parameter.is_lazy(t)]


def _written(versions: list[tuple[Tensor, int]]) -> list[Tensor]:
    return [tensor for tensor, version in versions if torch_private.version(tensor) != version]


def apply(
    results: Results, job: Job, table: Table, sent: Outgoing, arenas: dict[int, Arena]
) -> Any:
    """Changes the caller's objects. Gives the return value, or an `Unreturned`."""
    arena = arenas[0]
    unpickler = pickling.Unpickler(results.pickled, Incoming(arena, results.spans, sent), table)
    with torch.inference_mode(False):
        effects: _Effects = unpickler.load()  # nothing is touched unless all of this can be read
        for patch in results.patches:
            arena.read(patch.offset, patch.address, patch.length)
        for rank in arenas.keys() - {0}:
            parts.unpack(effects.parts, rank, arenas[rank])
        for change in effects.changes:
            snapshot.write(change.owner, change.aspect, change.new)
        torch.autograd.graph.increment_version(effects.written)
        RemovableHandle.next_id = max(RemovableHandle.next_id, effects.next_hook_id)
        vars(job.report).update(vars(effects.report))
        try:
            value = unpickler.load()
            job.notes.update(unpickler.load())
        except Exception as error:
            return Unreturned(f"The return value can't be rebuilt in the caller: {error!r}.")
        finally:
            random_state.put(effects.generators)
    return value if results.refusal is None else Unreturned(results.refusal)


class Unreturned(NamedTuple):
    """Takes the place of a return value that could not be sent back."""

    why: str
