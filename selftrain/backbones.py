"""Every installed backbone by its class name, imported on first use: `from ... import CPL`."""

from typing import Any

from selftrain.errors import PluginError
from selftrain.utils import registry


def _list_backbones() -> list[registry.Extension]:
    return [extension for extension in registry.list_extensions() if extension.kind == "backbone"]


def __getattr__(name: str) -> Any:
    entry_point_names = {
        extension.name for extension in _list_backbones() if extension.import_target[1] == name
    }
    if not entry_point_names:
        raise AttributeError(
            f"No backbone {name!r} is installed. Choose from: {', '.join(__dir__())}."
        )
    # Installing a third-party variant with the same class name must not replace the original.
    selected_names = entry_point_names & {name.lower()} or entry_point_names
    classes = {registry.load_extension("backbone", entry_name) for entry_name in selected_names}
    if len(classes) > 1:
        raise PluginError(
            f"The backbones {' and '.join(sorted(entry_point_names))} both have a class {name}. "
            "Import the intended one from its own package."
        )
    return classes.pop()


def __dir__() -> list[str]:
    return sorted({extension.import_target[1] for extension in _list_backbones()} - {""})
