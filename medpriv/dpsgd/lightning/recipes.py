"""Copies of objects of any other kind, made as pickle would make them."""

import copyreg
from multiprocessing.managers import BaseProxy
from types import BuiltinFunctionType
from typing import TYPE_CHECKING, Any

from medpriv.dpsgd.lightning.code_copies import Uncopyable
from medpriv.dpsgd.own_code import namespace_of

if TYPE_CHECKING:
    from medpriv.dpsgd.lightning.copies import Copier

_NEW_OBJECT = vars(copyreg)["__newobj__"]


def rebuilt(copier: "Copier", value: Any) -> Any:
    """Follow the recipe that pickle would use, with copies of its ingredients."""
    kind = type(value)
    try:
        special = copyreg.dispatch_table.get(kind)
        recipe: Any = special(value) if special else value.__reduce_ex__(4)
    except Exception as error:
        raise Uncopyable(f"<{kind.__name__}>") from error
    if isinstance(value, BaseProxy):  # Its copy would speak to the same process.
        raise Uncopyable(f"<{kind.__name__}>")
    if isinstance(recipe, str):  # The name of a global, such as a built-in function.
        return _itself(copier, value)
    make, arguments, *optional = recipe
    state, items, pairs = (*optional, None, None, None)[:3]
    copier.code.isolate(kind)
    if make is _NEW_OBJECT and len(arguments) == 1 and arguments[0] is kind:
        if not any(part is not None for part in optional) and _is_a_librarys_marker(copier, value):
            return value
        # The class's own __new__ may hand out its one instance again.
        ways = (base.__new__ for base in kind.__mro__)
        copy = next(new for new in ways if isinstance(new, BuiltinFunctionType))(kind)
    else:
        copy = copier(make)(*map(copier, arguments))
    if copy is value:
        return _itself(copier, value)
    copier.keep(value, copy)
    if getattr(value, "__dict__", None) is value:  # A dict whose keys are its attributes.
        copy.__dict__ = copy
    elif state is not None and hasattr(type(copy), "__setstate__"):
        copy.__setstate__(copier(state))
    elif state is not None:
        attributes, slots = copier(state) if type(state) is tuple else (copier(state), {})
        if attributes:
            vars(copy).update(attributes)
        for name, item in slots.items():
            object.__setattr__(copy, name, item)
    for item in items or ():
        if id(item) not in copier.hidden:
            copy.append(copier(item))
    for key, item in pairs or ():
        copy[copier(key)] = copier(item)
    return copy


def _is_a_librarys_marker(copier: "Copier", value: Any) -> bool:
    """A value such as ``dataclasses.MISSING`` holds nothing, and is known by its identity."""
    home = namespace_of(type(value))
    return not copier.code.is_own(home) and any(value is each for each in home.values())


def _itself(copier: "Copier", value: Any) -> Any:
    if getattr(value, "__dict__", None) and copier.code.is_own(namespace_of(type(value))):
        raise Uncopyable(f"<{type(value).__name__}>")
    return value
