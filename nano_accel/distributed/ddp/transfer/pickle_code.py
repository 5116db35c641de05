"""Pickles the user's functions and classes as they are now, with the globals that they name.

A worker imports the user's modules, but never the script or notebook. The caller's functions,
globals and class attributes are laid over both for the length of a call.
"""

from __future__ import annotations

import abc
import enum
import functools
import importlib
import importlib.util
import linecache
import marshal
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from nano_accel.system import object_graph, snapshot, torch_private, usercode
from nano_accel.system.snapshot import Absent, Names
from nano_accel.system.usercode import Namespace

_IDENTITY = ("__name__", "__file__", "__package__")
_FUNCTION_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__")
_METHODS = (types.FunctionType, staticmethod, classmethod, property, functools.cached_property)
# An imported module makes its own, and one process's lock means nothing in another.
_LOCKS = (type(threading.Lock()), type(threading.RLock()))


class Globals:
    """Stands for a namespace in a pickle, which would otherwise take everything in it."""

    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace

    def __reduce__(self) -> tuple[Any, ...]:
        identity = {name: self.namespace[name] for name in _IDENTITY if name in self.namespace}
        return Overlay.namespace, (Overlay, _module_of(self.namespace), identity)


class CodeReducer:
    """On the way back to the caller nothing is overlaid: its globals change only by write-back.

    In a pickle the class `Overlay` stands for the receiver's instance of it.
    """

    def __init__(self, overlay: bool) -> None:
        self._overlay = overlay
        self._globals: dict[int, Globals] = {}

    def function(self, function: types.FunctionType) -> Any:
        home = _home_of(function)
        if home is not None and not usercode.is_user_namespace(vars(home)):
            return _by_name(home, function)
        fields = {name: getattr(function, name) for name in (*_FUNCTION_FIELDS, "__kwdefaults__")}
        fields["__annotations__"] = dict(function.__annotations__)
        bound = [self._binding(*each) for each in self._named_globals(function)]
        state = Overlay, fields, dict(vars(function)), bound, self._own_name(function)
        arguments = function.__code__, self._handle(function.__globals__), function.__closure__
        return _function, arguments, (*state, _submodules(function)), None, None, _finish_function

    def cls(self, cls: type, by_value: Any) -> Any:
        """`by_value` is how cloudpickle sends it: `NotImplemented` if it can be imported."""
        overlaid = self._overlay and usercode.is_user_class(cls)
        if by_value is NotImplemented:
            if not overlaid:
                return NotImplemented
            place = sys.modules[cls.__module__], cls.__qualname__
            # Pickling the classes that it inherits from lays theirs over too.
            inherited = [*filter(usercode.is_user_class, (*cls.__mro__[1:], type(cls)))]
            state = Overlay, _class_state(cls), inherited
            return _find, place, state, None, None, _overlay_class
        if len(by_value) < 6:
            return by_value
        build, arguments, state, _, _, finish = by_value
        if "__slots__" in vars(cls) and not issubclass(cls, (tuple, enum.Enum)):
            arguments[3]["__slots__"] = vars(cls)["__slots__"]  # cloudpickle adds them too late
        extras = cls.__qualname__, list(vars(cls)), self._own_name(cls)
        return build, arguments, (Overlay, finish, state, *extras), None, None, _finish_class

    def _named_globals(self, function: types.FunctionType) -> Iterator[tuple[Namespace, Any]]:
        if _module_of(function.__globals__) is None:
            yield function.__globals__, usercode.names_in(function.__code__)[0]
        if self._overlay:
            yield from usercode.named_globals(function)

    def _binding(self, namespace: Namespace, names: Any) -> tuple[Globals, dict[str, Any]]:
        values = {name: namespace.get(name, Absent.ABSENT) for name in names}
        if _module_of(namespace) not in (None, sys.modules["__main__"]):
            values = {name: v for name, v in values.items() if not isinstance(v, _LOCKS)}
        return self._handle(namespace), values

    def _own_name(self, value: Any) -> Globals | None:
        """Where the name of a function or class must lead to it, for `torch.save` to find it."""
        home = _home_of(value) if self._overlay and "." not in value.__qualname__ else None
        return None if home is None else self._handle(vars(home))

    def _handle(self, namespace: Namespace) -> Globals:
        return self._globals.setdefault(id(namespace), Globals(namespace))


class Overlay:
    """The names that one pickle has bound in this process."""

    def __init__(self) -> None:
        self.namespaces: list[Namespace] = []
        self._before: dict[int, tuple[Namespace, dict[str, Any]]] = {}
        self._classes: list[snapshot.Snapshot] = []

    def namespace(self, module: types.ModuleType | None, identity: dict[str, Any]) -> Namespace:
        namespace = {} if module is None else vars(module)
        for name, value in {**identity, "__builtins__": __builtins__}.items():
            if namespace.get(name) is None:
                namespace[name] = value
        self.namespaces.append(namespace)
        return namespace

    def bind(self, namespace: Namespace, values: dict[str, Any]) -> None:
        before = self._before.setdefault(id(namespace), (namespace, {}))[1]
        for name, value in values.items():
            old = before.setdefault(name, namespace.get(name, Absent.ABSENT))
            if value is not Absent.ABSENT:
                namespace[name] = value
            elif not isinstance(old, types.ModuleType):  # importing it again would not bind it
                namespace.pop(name, None)

    def set_class(self, cls: type, values: dict[str, Any]) -> None:
        self._classes.append(snapshot.Snapshot([cls]))
        snapshot.write(
            cls, "class", {n: v for n, v in values.items() if vars(cls).get(n, cls) is not v}
        )

    def watched(self) -> list[Names]:
        return [Names(namespace, list(before)) for namespace, before in self._before.values()]

    def undo(self) -> None:
        """Leaves nothing of the call in the modules that stay imported."""
        for namespace, before in self._before.values():
            self.bind(namespace, dict(before))
        for each in reversed(self._classes):
            each.restore()


def code(value: types.CodeType) -> Any:
    """Keeps the file name, and the source if only the caller has it, as with a notebook's cells."""
    entry = linecache.cache.get(value.co_filename, ())
    source = entry if len(entry) == 4 and entry[1] is None else None
    return _code, (marshal.dumps(value), source)


def cell(value: types.CellType) -> Any:
    try:
        return _cell, (), (value.cell_contents,), None, None, _fill_cell
    except ValueError:
        return _cell, ()


def module(value: types.ModuleType) -> Any:
    if sys.modules.get(value.__name__) is not value:
        return NotImplemented
    return _import, (value.__name__, vars(value).get("__file__"))


def cached_function(value: Any) -> Any:
    """A function under `functools.lru_cache`, which starts with an empty cache."""
    home = sys.modules.get(value.__module__)
    if home is not None and not usercode.is_user_namespace(vars(home)):
        return NotImplemented
    return _cached_function, (value.__wrapped__, value.cache_parameters())


def cached_property(value: functools.cached_property[Any]) -> Any:
    return type(value), (value.func,), {"attrname": value.attrname}


def _module_of(namespace: Namespace) -> types.ModuleType | None:
    found = sys.modules.get(namespace.get("__name__", ""))
    return found if getattr(found, "__dict__", None) is namespace else None


def _by_name(home: types.ModuleType, function: types.FunctionType) -> Any:
    """An optimizer's `step` runs the step hooks only once its class has had an instance, which may
    be so in one process and not in the other. A scheduler keeps the function that it found."""
    owner, _, name = function.__qualname__.rpartition(".")
    kind = _find(home, owner) if owner and name == "step" else object
    if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
        return NotImplemented
    return torch_private.step_function, (kind, torch_private.runs_step_hooks(function))


def _home_of(value: Any) -> types.ModuleType | None:
    """The module in which the name of a function or class leads to it."""
    home = sys.modules.get(value.__module__)
    try:
        return home if home is not None and _find(home, value.__qualname__) is value else None
    except AttributeError:
        return None


def _class_state(cls: type) -> dict[str, Any]:
    # Under another metaclass, such as an enum's, the data is that metaclass's own business.
    ordinary = type(cls) in (type, abc.ABCMeta)
    return {
        name: value
        for name, value in object_graph.class_attributes(cls).items()
        if isinstance(value, _METHODS) or (ordinary and not isinstance(value, _LOCKS))
    }


def _submodules(function: types.FunctionType) -> list[types.ModuleType]:
    """What `package.part.name` needs to have been imported."""
    as_globals, every = usercode.names_in(function.__code__)
    values = (function.__globals__.get(name) for name in as_globals)
    found = [value for value in values if isinstance(value, types.ModuleType)]
    for parent in found:
        parts = (sys.modules.get(f"{parent.__name__}.{name}") for name in every)
        found += [part for part in parts if part is not None and part not in found]
    return found


def _import(name: str, path: str | None) -> types.ModuleType:
    if name in sys.modules:
        return sys.modules[name]
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        # The caller may have loaded it by its path.
        spec = importlib.util.spec_from_file_location(name, path) if path else None
        if spec is None or spec.loader is None or not f"{name}.".startswith(f"{error.name}."):
            raise
    loaded = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


def _find(home: types.ModuleType, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), home)


def _code(data: bytes, source: Any) -> types.CodeType:
    value: types.CodeType = marshal.loads(data)
    if source is not None:
        linecache.cache[value.co_filename] = source
    return value


def _cell() -> types.CellType:
    return types.CellType()


def _fill_cell(value: types.CellType, state: tuple[Any]) -> None:
    (value.cell_contents,) = state


def _function(body: types.CodeType, namespace: Namespace, cells: Any) -> types.FunctionType:
    return types.FunctionType(body, namespace, closure=cells)


def _finish_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    overlay, fields, attributes, bound, home, _ = state
    for name, value in fields.items():
        setattr(function, name, value)
    vars(function).update(attributes)
    for namespace, values in bound:
        overlay.bind(namespace, values)
    if home is not None:
        overlay.bind(home, {function.__qualname__: function})


def _overlay_class(cls: type, state: tuple[Any, ...]) -> None:
    state[0].set_class(cls, state[1])


def _finish_class(cls: type, state: tuple[Any, ...]) -> None:
    overlay, finish, contents, cls.__qualname__, names, home = state
    # cloudpickle reuses the class from an earlier call, with whatever that call left on it.
    for name in object_graph.class_attributes(cls).keys() - set(names):
        delattr(cls, name)
    finish(cls, contents)
    if home is not None:
        overlay.bind(home, {cls.__qualname__: cls})


def _cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
