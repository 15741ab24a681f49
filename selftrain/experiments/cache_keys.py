"""Cache keys: digests of the data, objects and code that determine a run."""

import argparse
import ast
import contextlib
import dis
import functools
import hashlib
import importlib.util
import inspect
import json
import sys
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from selftrain.data.dataset import GroundingDataset
from selftrain.data.metadata import DatasetMetadata
from selftrain.data.text_inputs import hash_text_features
from selftrain.models.serialization import serialize_tensors
from selftrain.utils.filesystem import PathLike
from selftrain.utils.registry import find_backbone_extension

_MAX_DEPTH = 12  # terminates cycles among an object's attributes
_REPR_TYPES = (bytes, complex, range, slice, torch.dtype)  # their value is not in attributes
_CONSTANT_TYPES = (str, int, float, tuple, frozenset, functools.partial, *_REPR_TYPES)
_DATA_TYPES = (list, dict, set, Tensor, np.ndarray, Path, SimpleNamespace, argparse.Namespace)


def hash_source_files(
    module_names: Iterable[str], included_packages: Iterable[str]
) -> dict[str, str]:
    """Map the modules and their transitive imports to the SHA-256 of their files.

    Imports are read from the source, so those inside functions count before they have run. The
    standard library and installed packages are excluded, except for `included_packages`.
    """
    included_packages, pending_names = set(included_packages), list(module_names)
    digests: dict[str, str] = {}
    visited_names = {"__main__"}
    while pending_names:
        if (name := pending_names.pop()) in visited_names:
            continue
        visited_names.add(name)
        package = name.partition(".")[0]
        if is_library_module(package) and (package not in included_packages or package == "torch"):
            continue
        spec = _find_spec(name)
        if spec is None or not spec.origin or not Path(spec.origin).is_file():
            continue
        source = Path(spec.origin).read_bytes()
        digests[name] = hashlib.sha256(source).hexdigest()
        if spec.parent:
            pending_names.append(spec.parent)
        if spec.origin.endswith(".py"):
            pending_names += _parse_imports(source, spec.parent or "")
    return digests


def is_library_module(module_name: str) -> bool:
    """Whether a module belongs to the standard library or to a non-editable installation."""
    if module_name == "__main__":
        return False
    spec = _find_spec(module_name.partition(".")[0])
    if spec is None:
        return False
    locations = [spec.origin] if spec.has_location else spec.submodule_search_locations
    return all(_is_library_path(Path(location or "")) for location in locations or ())


@functools.cache
def _is_library_path(path: Path) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or path.is_relative_to(sysconfig.get_path("stdlib"))


def _find_spec(name: str) -> ModuleSpec | None:
    """Locate a module without importing it or its parents."""
    if module := sys.modules.get(name):
        return getattr(module, "__spec__", None)
    parent_name, _, last_name = name.rpartition(".")
    if not parent_name:
        return importlib.util.find_spec(name) if name else None
    parent = _find_spec(parent_name)
    if parent is None or not parent.submodule_search_locations:
        return None
    # With its full name, a namespace package would look up its parent in sys.modules.
    spec = PathFinder.find_spec(last_name, list(parent.submodule_search_locations))
    if spec is not None:
        spec.name = name
    return spec


@functools.lru_cache(maxsize=4096)
def _parse_imports(source: bytes, package: str) -> tuple[str, ...]:
    names: list[str] = []
    with contextlib.suppress(SyntaxError, ImportError):  # importing the module reports these
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base_name = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                # An imported name may be a submodule.
                names += [base_name, *(f"{base_name}.{alias.name}" for alias in node.names)]
    return tuple(names)


@functools.lru_cache(maxsize=4096)
def _list_referenced_names(code: CodeType) -> tuple[list[str], list[str]]:
    """Return the modules that `code` imports, and the outer variables that it only reads."""
    instructions = list(dis.get_instructions(code))

    def list_operands(*opnames: str) -> list[str]:
        return [instruction.argval for instruction in instructions if instruction.opname in opnames]

    assigned_names = list_operands("STORE_GLOBAL", "STORE_DEREF")  # counters and caches
    loaded_names = dict.fromkeys(list_operands("LOAD_GLOBAL", "LOAD_DEREF"))
    return list_operands("IMPORT_NAME"), [
        name for name in loaded_names if name not in assigned_names
    ]


def compute_cache_key(value: Any) -> str:
    """Return the first 12 hexadecimal digits of the SHA-256 of a JSON-serializable value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def hash_file(path: PathLike) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_labeled_dataset(dataset: GroundingDataset, metadata: DatasetMetadata) -> str:
    """Digest the rows with their labels, durations, features and extras."""
    rows, durations = dataset.annotations.rows, dataset.durations().tolist()
    extras = _CodeCollector().serialize_value([row.extras for row in rows if row.extras])
    text_digests = [hash_text_features(metadata.text_features)] if metadata.text_features else []
    return compute_cache_key([ascii(rows), durations, metadata.fingerprint, extras, *text_digests])


def hash_code(*objects: Any) -> str:
    """Digest the code of classes, functions, or instances and their submodules.

    It covers their loaded bytecode and the source files that they import. The package of each of
    `objects` counts even if it is installed, and so does a registered backbone's version.
    """
    collector, included_packages, versions = _CodeCollector(), [], []
    for value in objects:
        definition = value if isinstance(value, type | FunctionType) else type(value)
        included_packages.append(str(definition.__module__).partition(".")[0])
        if isinstance(definition, type) and (extension := find_backbone_extension(definition)):
            versions.append(extension.version)
        for component in value.modules() if isinstance(value, nn.Module) else [value]:
            collector.add_definition(component)
    return compute_cache_key([versions, collector.compute_digest(included_packages)])


def hash_object(value: Any) -> str:
    """Digest an object's attributes and tensors, recursively, and the code of all of them."""
    collector = _CodeCollector()
    return compute_cache_key([collector.serialize_value(value), collector.compute_digest()])


class _CodeCollector:
    """Collects loaded bytecode, following the globals that it names, and its modules.

    Bytecode identifies what a script or notebook defines: a script's file changes with every seed
    that is added to it. It also distinguishes an edited file from one that was edited and reloaded.
    """

    def __init__(self) -> None:
        self._digest_inputs: list[Any] = []
        self._module_names: set[str] = set()
        self._visited_definitions: set[object] = set()

    def compute_digest(self, included_packages: Sequence[str] = ()) -> str:
        file_digests = hash_source_files(self._module_names, included_packages)
        return compute_cache_key([self._digest_inputs, file_digests])

    def serialize_value(self, value: Any, depth: int = _MAX_DEPTH) -> Any:
        """Return the data in `value` as JSON, and collect its code."""
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, _REPR_TYPES):
            return repr(value)
        if isinstance(value, functools.partial):
            value = [value.func, value.args, value.keywords]
        if isinstance(value, MethodType):
            value = [value.__func__, value.__self__]
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            return hashlib.sha256(serialize_tensors({"": value})).hexdigest()
        self.add_definition(value)
        if inspect.isroutine(value) or isinstance(value, type | ModuleType):
            return getattr(value, "__qualname__", None)
        if hasattr(value, "__array__") and not isinstance(value, Tensor):
            return hashlib.sha256(value.__array__().tobytes()).hexdigest()
        if isinstance(value, Path | set | frozenset):
            return str(value) if isinstance(value, Path) else sorted(map(str, value))
        if depth == 0:
            return None
        if isinstance(value, list | tuple):
            return [self.serialize_value(item, depth - 1) for item in value]
        if isinstance(value, Mapping):
            return {str(key): self.serialize_value(item, depth - 1) for key, item in value.items()}
        fields = attrs.asdict(value, recurse=False) if attrs.has(type(value)) else {}
        attributes = fields or object.__getstate__(value)  # its __dict__ and __slots__
        return [type(value).__qualname__, self.serialize_value(attributes, depth - 1)]

    def add_definition(self, value: Any) -> None:
        """Collect a module, class or function, or the class of any other value."""
        if isinstance(value, ModuleType):
            self._module_names.add(value.__name__)
            return
        if isinstance(value, property):
            value = value.fget
        value = inspect.getattr_static(value, "__wrapped__", value)
        if isinstance(value, staticmethod | classmethod) or inspect.ismethod(value):
            value = value.__func__
        if not isinstance(value, type | FunctionType):
            value = type(value)
        if value in self._visited_definitions:
            return
        self._visited_definitions.add(value)
        module_name = str(value.__module__)
        self._module_names.add(module_name)
        if module_name.partition(".")[0] == "selftrain" or is_library_module(module_name):
            return
        self._digest_inputs.append(f"{module_name}:{value.__qualname__}")
        if isinstance(value, type):
            self._add_class(value)
        else:
            self._add_function(value)

    def _add_class(self, definition: type) -> None:
        for base in definition.__bases__:
            self.add_definition(base)
        for name, member in list(vars(definition).items()):
            if name == "__hash__":  # attrs generates it with a constant that differs by process
                continue
            if callable(member) or isinstance(member, classmethod | property):
                self.add_definition(member)
            elif definition.__module__ == "__main__" and not name.startswith("__"):
                self._digest_inputs.append([name, self.serialize_value(member)])

    def _add_function(self, function: FunctionType) -> None:
        self._digest_inputs.append(
            self.serialize_value([function.__defaults__, function.__kwdefaults__])
        )
        namespace = dict(function.__globals__)
        closure = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in closure:
            with contextlib.suppress(ValueError):  # an empty cell
                namespace[name] = cell.cell_contents
        self._add_bytecode(function.__code__, namespace)

    def _add_bytecode(self, code: CodeType, namespace: Mapping[str, Any]) -> None:
        self._digest_inputs += [code.co_code.hex(), code.co_names]
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._add_bytecode(constant, namespace)
            else:
                self._digest_inputs.append(self.serialize_value(constant))
        imported_names, loaded_names = _list_referenced_names(code)
        self._module_names.update(imported_names)
        for name in filter(namespace.__contains__, loaded_names):
            self._add_global(namespace[name], code, namespace.get("__name__") == "__main__")

    def _add_global(self, value: Any, code: CodeType, is_script: bool) -> None:
        self.add_definition(value)
        if isinstance(value, MethodType):
            self._add_global(value.__self__, code, is_script)
        elif isinstance(value, ModuleType):
            if value.__name__ != "selftrain" and not is_library_module(value.__name__):
                for name in code.co_names:  # as in `helpers.scale`
                    if not isinstance(member := vars(value).get(name), ModuleType):
                        self._add_global(member, code, is_script=False)
        elif isinstance(value, _CONSTANT_TYPES) or (
            is_script and (isinstance(value, _DATA_TYPES) or type(value).__module__ == "__main__")
        ):
            self._digest_inputs.append(self.serialize_value(value))
