"""One patient's copies of the user's code, with the variables that it keeps.

A function's copy has closures, defaults and attributes of its own, and globals that are copied as
it reads them. So it needs no search of the code, and an unread global costs nothing. A class must
keep its identity, so its methods and data lead to copies until the step has ended.
"""

import builtins
import functools
import gc
import importlib
import os
import sys
import types
from collections.abc import Callable, Container, Mapping
from enum import EnumType
from functools import cache, partial, reduce
from typing import Any, Protocol

from medpriv.dpsgd.lightning.large_copies import LazyDict
from medpriv.dpsgd.own_code import is_own, names_in, namespace_of, package
from medpriv.dpsgd.seeding import is_users
from medpriv.support.errors import MedprivError

CACHED_FUNCTION = type(cache(print))
_METHODS = (types.FunctionType, property, staticmethod, classmethod, CACHED_FUNCTION)
# Python reads these from a function's globals without asking for them.
_ABOUT_THE_MODULE = ("__name__", "__package__", "__spec__", "__loader__", "__file__")
_IMMUTABLE_CLASS = 1 << 8


class Uncopyable(MedprivError):
    """Something that a step uses would have to be shared between patients."""


class _Copier(Protocol):
    def __call__(self, value: Any) -> Any: ...
    def named(self, name: str, value: Any) -> Any: ...
    def variable(self, owner: object, name: str, value: Any) -> Any: ...
    def copy_of(self, value: Any) -> Any: ...
    def keep(self, value: Any, copy: Any) -> Any: ...
    def is_shared(self, owner: object, name: str, value: Any) -> bool: ...


class CodeCopier:
    """Copies functions, modules and the contents of classes for a ``Copier``.

    ``packages`` count as the user's own wherever they are installed. With ``every_branch``, a
    function's globals are copied at once, which shows those that only a rare patient would meet.
    """

    def __init__(self, copier: _Copier, packages: Container[str], *, every_branch: bool) -> None:
        self._copier, self._packages, self._every_branch = copier, packages, every_branch
        self._classes: dict[type, dict[str, Any]] = {}
        self._namespaces: dict[int, LazyDict] = {}

    def close(self) -> None:
        for kind, attributes in self._classes.items():
            for name in vars(kind).keys() - attributes.keys() - {"__slotnames__"}:
                delattr(kind, name)
            for name, value in attributes.items():
                if vars(kind).get(name) is not value:
                    setattr(kind, name, value)
        for namespace in self._namespaces.values():
            namespace.discard()
        self._classes, self._namespaces = {}, {}

    def is_own(self, namespace: Mapping[str, Any]) -> bool:
        return is_own(namespace) or package(namespace.get("__name__")) in self._packages

    def isolate(self, kind: type) -> type:
        for base in _unknown_classes(kind):
            if base not in self._classes:
                self._classes[base] = dict(vars(base))
                own = self.is_own(namespace_of(base))
                for name, value in self._classes[base].items():
                    if _may_keep_state(base, name, value, own=own) and not (
                        self._copier.is_shared(base, name, value)
                    ):
                        later = _DataAttribute if hasattr(type(value), "__set__") else _Attribute
                        setattr(base, name, later(self._copier, base, name, value, own))
        return kind

    def function(self, value: Any) -> Any:
        copier, home = self._copier, value.__globals__
        if original := vars(value).get("_torchdynamo_orig_callable"):
            return copier(original)
        if not (own := self.is_own(home)) and self._belongs_to_a_library(value):
            return value
        code, closure = value.__code__, value.__closure__ or ()
        new = [copier.copy_of(cell) is None for cell in closure]
        cells = tuple(copier.copy_of(c) or copier.keep(c, types.CellType()) for c in closure)
        variables = self._namespace(home) if own else home
        copy = copier.keep(value, types.FunctionType(code, variables, value.__name__, None, cells))
        copy.__module__, copy.__qualname__ = value.__module__, value.__qualname__
        if defaults := value.__defaults__:
            names = code.co_varnames[: code.co_argcount][-len(defaults) :]
            copy.__defaults__ = tuple(map(copier.named, names, defaults[-len(names) :]))
        copy.__kwdefaults__ = copier(value.__kwdefaults__)
        self._copy_attributes(value, copy)
        for name, cell, mine, is_new in zip(code.co_freevars, closure, cells, new, strict=True):
            if is_new and cell != types.CellType():
                mine.cell_contents = copier.variable(cell, name, cell.cell_contents)
        if own and self._every_branch:
            for name in names_in(code, "LOAD_GLOBAL"):
                variables.get(name)
        return copy

    def cached_function(self, value: Any) -> Any:
        """The copy knows the results that are cached already, and keeps new ones to itself."""
        if self._belongs_to_a_library(value):
            return value
        copier, parameters = self._copier, value.cache_parameters()

        def compute(*arguments: Any, **keywords: Any) -> Any:
            if known := _cached_result(value, arguments, keywords):
                return copier.named(f"{value.__name__}()", known[0])
            return copy.__wrapped__(*arguments, **keywords)

        copy = copier.keep(value, functools.lru_cache(**parameters)(compute))
        self._copy_attributes(value, copy)
        return copy

    def module(self, value: types.ModuleType) -> Any:
        # Other kinds of module, such as torch.backends.cudnn, are a library's switches.
        if type(value) is not types.ModuleType and not self.is_own(vars(value)):
            return value
        return self._copier.keep(value, _Module(value, self._namespace(vars(value))))

    def _belongs_to_a_library(self, function: Any) -> bool:
        """Such a function can be imported, and the library may compare with it."""
        if self.is_own(namespace_of(function)):
            return False
        home, path = sys.modules.get(function.__module__), function.__qualname__.split(".")
        return reduce(lambda at, name: getattr(at, name, None), path, home) is function

    def _copy_attributes(self, function: Any, copy: Any) -> None:
        for name, item in vars(function).items():
            vars(copy)[name] = self._copier.variable(function, name, item)

    def _namespace(self, real: dict[str, Any]) -> LazyDict:
        if id(real) not in self._namespaces:
            own = self.is_own(real)
            read = partial(self._own_global, real) if own else self._library_global
            namespace = self._namespaces[id(real)] = LazyDict.of(real, read)
            if own:
                namespace.update({name: real[name] for name in _ABOUT_THE_MODULE if name in real})
                # A class body skips the lookup of globals, and goes on to the built-in names.
                built_in = LazyDict.of(namespace, lambda _, value: value)
                built_in.update(vars(builtins), __import__=self._importer(__import__))
                namespace["__builtins__"] = built_in
                # Without this, a warning would be shown again for every patient.
                namespace["__warningregistry__"] = real.setdefault("__warningregistry__", {})
        return self._namespaces[id(real)]

    def _own_global(self, namespace: dict[str, Any], name: str, value: Any) -> Any:
        if any(value is each for each in (sys.modules, os.environ, importlib.import_module)):
            return self._library_global(name, value)
        if value is sys.stdout or value is sys.stderr:
            return value
        return self._copier.variable(namespace, name, value)

    def _library_global(self, name: str, value: Any) -> Any:
        """A library's objects are shared, except those that lead to the user's variables."""
        if value is sys.modules:
            return LazyDict.of(value, self._library_global)
        if value is os.environ:
            return LazyDict.of(value, lambda _, text: text)
        if value is importlib.import_module:
            return self._importer(value)
        return self._copier(value) if issubclass(type(value), types.ModuleType) else value

    def _importer(self, load: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments, **keywords: self._copier(load(*arguments, **keywords))


class _Module:
    """Stands for a module. Its attributes are the globals of the copied functions."""

    __slots__ = ("__dict__", "__real")

    def __init__(self, real: types.ModuleType, namespace: LazyDict) -> None:
        self.__real, self.__dict__ = real, namespace

    def __getattr__(self, name: str) -> Any:
        return vars(self)[name] if name in vars(self) else getattr(self.__real, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__real)


class _Attribute:
    """Takes the place of a class's method or value, and copies it when it is first used."""

    __slots__ = ("_copier", "_kind", "_name", "_own", "_real")

    def __init__(self, copier: _Copier, kind: type, name: str, real: Any, own: bool) -> None:
        self._copier, self._kind, self._name, self._real, self._own = copier, kind, name, real, own

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        value = self._value(instance)
        bind = getattr(type(value), "__get__", None)
        return bind(value, instance, kind) if bind else value

    def _value(self, instance: Any) -> Any:
        # A signal may have the real module save a checkpoint in the middle of a step.
        if self._copier.copy_of(instance) is not None:
            return self._real
        if (copy := self._copier.copy_of(self._real)) is not None:
            return copy
        try:
            return self._copier.variable(self._kind, self._name, self._real)
        except Uncopyable as error:
            if self._own:
                raise Uncopyable(f"{self._kind.__name__}.{error}") from error.__cause__
            return self._real


class _DataAttribute(_Attribute):
    """The same for a property, which is also written through."""

    __slots__ = ()

    def __set__(self, instance: Any, value: Any) -> None:
        self._value(instance).__set__(instance, value)

    def __delete__(self, instance: Any) -> None:
        self._value(instance).__delete__(instance)


@cache
def _unknown_classes(kind: type) -> list[type]:
    return [
        base
        for base in (*kind.__mro__, *type(kind).__mro__)
        if (is_users(base.__module__) or is_own(namespace_of(base)))
        and not base.__flags__ & _IMMUTABLE_CLASS
    ]


def _may_keep_state(kind: type, name: str, value: Any, *, own: bool) -> bool:
    if issubclass(type(value), _METHODS):
        return own
    if name.startswith("__") or name == "_abc_impl" or isinstance(kind, EnumType):
        return own and name in ("__call__", "__init__", "__getitem__")
    return own or not hasattr(type(value), "__get__")


def _cached_result(function: Any, arguments: tuple[Any, ...], keywords: Any) -> list[Any]:
    """Look into an ``lru_cache``. A call would count as a hit, or store a patient's arguments."""
    # It refers to its class, any key and result of a bounded cache, its table, function and mark.
    parts = gc.get_referents(function)
    end = max(at for at, part in enumerate(parts) if part is function.__wrapped__) - 1
    table, mark, typed = parts[end], parts[end + 2], function.cache_parameters()["typed"]
    key: Any = functools._make_key(arguments, keywords, typed, (mark,))
    if (key := tuple(key) if isinstance(key, list) else key) not in table:
        return []
    if end == 1:
        return [table[key]]
    stride = (end - 1) // len(table)
    return [dict(zip(parts[1:end:stride], parts[2:end:stride], strict=True))[key]]
