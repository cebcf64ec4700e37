"""Replaces attributes for a while, and puts back exactly what was there."""

from collections.abc import Callable
from functools import partial, update_wrapper
from operator import getitem
from types import CellType, ModuleType
from typing import Any

_ABSENT = object()


class _OnInstance(partial[Any]):
    """A replacement that a pickled or copied instance does not take along, as when a spawned worker gets a trainer."""

    original: tuple[Callable[..., Any], tuple[Any, ...]]

    def __reduce__(self) -> Any:
        return self.original


class Patches:
    """A set of replaced attributes. A replacement must do nothing extra once it is undone, as others may keep it."""

    def __init__(self) -> None:
        self._done: list[tuple[Any, str, Any, Any]] = []

    def wrap(self, place: tuple[Any, str], wrapper: Callable[[Any], Any]) -> None:
        """Replace a function by `wrapper(function)`, on a module, class, instance or closure cell."""
        target, name = place
        stored = _stored(target, name)
        replacement: Any = wrapper(getattr(target, name))
        if isinstance(stored, staticmethod) and isinstance(target, type):
            replacement = staticmethod(replacement)
        elif not isinstance(target, type | ModuleType | CellType):
            replacement = update_wrapper(_OnInstance(replacement), replacement, updated=())
            # The copy has no attributes of its own yet, so `getattr` finds the method of its class.
            replacement.original = (getattr, (target, name)) if stored is _ABSENT else (getitem, ((stored,), 0))
        self._done.append((target, name, stored, replacement))
        setattr(target, name, replacement)

    def undo(self) -> None:
        while self._done:
            target, name, stored, replacement = self._done.pop()
            if _stored(target, name) is not replacement:
                continue  # Someone has wrapped our wrapper, and would lose theirs.
            if stored is _ABSENT:
                delattr(target, name)
            else:
                setattr(target, name, stored)


def _stored(target: Any, name: str) -> Any:
    return target.cell_contents if isinstance(target, CellType) else vars(target).get(name, _ABSENT)
