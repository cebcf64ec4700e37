"""Imports the modules that hold a user's cost functions."""

import hashlib
import importlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from trainer_plugins.costs import registry


def load_cost_modules(names: Iterable[str | os.PathLike[str]]) -> None:
    """Import dotted module names or paths of `.py` files. A file runs again only when its content has changed.

    Raises:
        ValueError: with one line that names the module and the cause. What that module registered is undone.
    """
    for item in [names] if isinstance(names, str) else names:
        name = os.fspath(item)
        restore = registry.checkpoint()
        try:
            _load(name)
        except (Exception, SystemExit) as error:
            restore()
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            raise ValueError(f"Could not load the costs in {name}: {cause}") from error


def _load(name: str) -> None:
    if name.endswith(".py") or "/" in name or os.sep in name:
        _run_file(Path(name).expanduser())
        return
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        # An installed command, unlike `python -m`, does not have the working directory on its import path.
        nearby = Path(*name.split(".")).with_suffix(".py")
        if not f"{name}.".startswith(f"{error.name}.") or not nearby.is_file():
            raise
        _run_file(nearby)


def _run_file(path: Path) -> None:
    # Given bytes, compile() deals with a byte-order mark, an encoding line and CRLF as an import does.
    source = path.read_bytes()
    location = str(path.resolve())
    if registry.loaded_files.get(location) == source:
        return
    module = ModuleType(f"_trainer_plugins_costs_{hashlib.sha256(os.fsencode(location)).hexdigest()[:12]}")
    module.__file__ = location
    # Dataclasses look their module up here.
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, location, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[module.__name__]
        raise
    registry.loaded_files[location] = source
