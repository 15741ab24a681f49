"""Importing one submodule of a library whose `__init__` is slow."""

import builtins
import functools
import importlib
import importlib.util
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import SimpleNamespace
from typing import Any


@functools.cache
def import_submodule(name: str) -> Any:
    """Return a private copy of the module `name`, without executing its parent packages.

    `nltk/__init__.py` imports SciPy and scikit-learn, which takes over a second. `sys.modules`
    gets no entry of the library, so other code imports it as usual. A module that cannot be
    executed in isolation is imported normally.
    """
    try:
        return _execute_module(name)
    except Exception:
        return importlib.import_module(name)


@functools.cache
def _execute_module(name: str) -> Any:
    library, *parents, _ = name.split(".")

    def import_dependency(
        target: str, global_names: Any, local_names: Any, fromlist: Sequence[str], level: int
    ) -> Any:
        if target == library:
            return SimpleNamespace({key: _execute_module(f"{library}.{key}") for key in fromlist})
        if target.startswith(f"{library}.") and fromlist:
            return _execute_module(target)
        return builtins.__import__(target, global_names, local_names, fromlist, level)

    library_spec: Any = importlib.util.find_spec(library)
    directory = Path(library_spec.origin).parent.joinpath(*parents)
    spec: Any = PathFinder.find_spec(name, [str(directory)])
    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_dependency}
    spec.loader.exec_module(module)
    return module
