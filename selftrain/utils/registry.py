"""Entry-point extensions and the libraries of optional extras, imported on first use."""

import contextlib
import functools
import importlib
import operator
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import attrs

from selftrain.errors import InputError, PluginError, SelftrainError
from selftrain.utils.config import format_choices
from selftrain.utils.filesystem import expand_home
from selftrain.utils.shared_context import SharedContext

ENTRY_POINT_GROUP = "selftrain"
# Output that a module prints on import must not end up in a command's JSON.
_redirect_stdout = SharedContext(lambda: contextlib.redirect_stdout(sys.stderr))


@contextlib.contextmanager
def wrap_plugin_errors(
    message: str, hint: str, passthrough: tuple[type[Exception], ...] = (SelftrainError,)
) -> Iterator[None]:
    """Convert any exception from third-party code, except `passthrough`, to PluginError."""
    try:
        yield
    except passthrough:
        raise
    except (Exception, SystemExit) as error:
        raise PluginError(f"{message}: {type(error).__name__}: {error}. {hint}") from error


@attrs.frozen
class Extension:
    """An entry point named KIND.NAME. A bare NAME is a backbone."""

    kind: str
    name: str
    package: str
    version: str
    entry_point: metadata.EntryPoint

    @property
    def import_target(self) -> tuple[str, str]:
        """The module and attribute names. Unlike `EntryPoint.attr`, it accepts any value."""
        module, _, attribute = self.entry_point.value.partition("[")[0].partition(":")
        return module.strip(), attribute.strip()

    def load(self) -> Any:
        message = f"The {self.kind} {self.name!r} of the package {self.package} failed to import"
        hint = "Fix or reinstall that package."
        with wrap_plugin_errors(message, hint, passthrough=()), _redirect_stdout:
            return self.entry_point.load()


@functools.cache
def list_extensions() -> tuple[Extension, ...]:
    """Return all installed extensions, without importing them."""
    extensions = []
    for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
        kind, _, name = entry_point.name.lower().rpartition(".")
        package, version = _read_name_and_version(entry_point.dist)
        extensions.append(Extension(kind or "backbone", name, package, version, entry_point))
    return tuple(sorted(extensions, key=lambda extension: (extension.kind, extension.name)))


@functools.cache
def _read_name_and_version(distribution: metadata.Distribution | None) -> tuple[str, str]:
    """Return the name and the version. Each access to them parses the metadata file again."""
    return (distribution.name, distribution.version) if distribution else ("?", "?")


def list_extension_names(kind: str) -> list[str]:
    """Return the sorted names of the installed extensions of `kind`."""
    return sorted({extension.name for extension in list_extensions() if extension.kind == kind})


def load_extension(kind: str, name: str) -> Any:
    """Import the object of an entry point in the group "selftrain".

    Args:
        kind: The entry point's prefix, such as "backbone", "recipe", "view" or "plugin".
        name: The extension's name, case-insensitive.

    Returns:
        The registered object, usually a class.

    Raises:
        PluginError: The extension is missing, is registered by two packages, or fails to import.
    """
    matches = [
        extension
        for extension in list_extensions()
        if (extension.kind, extension.name) == (kind, name.lower())
    ]
    if not matches:
        hint = format_choices(name, list_extension_names(kind))
        raise PluginError(f"No {kind} {name!r} is installed. {hint}")
    if len({extension.entry_point.value for extension in matches}) > 1:
        packages = " and ".join(extension.package for extension in matches)
        raise PluginError(f"Both {packages} provide the {kind} {name!r}. Uninstall one of them.")
    return matches[0].load()


def import_object(kind: str, name: str) -> Any:
    """Import an installed extension, `module:Class` or `file.py:Class`. `name` must be trusted."""
    if name.endswith(".py"):
        raise PluginError(
            f"The {kind} {name!r} has no class name. Append it, as in {name}:My{kind.title()}."
        )
    if ":" not in name:
        return load_extension(kind, name)
    module, _, attribute = name.rpartition(":")
    directory, file = Path.cwd(), None
    if module.endswith(".py"):
        file = expand_home(module).absolute()
        if not file.is_file():
            raise PluginError(
                f"There is no file {file} to import the {kind} {attribute} from. Check the path."
            )
        directory, module = file.parent, file.stem
    hint = (
        "Pass module:Class, with the module installed or in the current directory, or "
        "path/to/file.py:Class."
    )
    # The user's file shadows an installed module of the same name, for this import only.
    sys.path.insert(0, str(directory))
    try:
        with wrap_plugin_errors(f"The {kind} {name} failed to import", hint, passthrough=()):
            imported_module = importlib.import_module(module)
            source_file = Path(getattr(imported_module, "__file__", None) or "")
            if file is None or source_file.resolve() == file.resolve():
                return operator.attrgetter(attribute)(imported_module)
    finally:
        sys.path.remove(str(directory))
        if str(directory) not in sys.path:
            sys.path.append(str(directory))  # for the module's own later imports, and for workers
    raise PluginError(
        f"{file} cannot be imported: its module name conflicts with {imported_module}. Rename the "
        "file."
    )


def find_backbone_extension(backbone_class: type) -> Extension | None:
    """Return the entry point that provides `backbone_class`, if there is one."""
    package = backbone_class.__module__.split(".")[0]
    for extension in list_extensions():
        module, attribute = extension.import_target
        # Only the package that defines the class is imported for the comparison.
        is_related = module in sys.modules or module.split(".")[0] == package
        if extension.kind == "backbone" and attribute == backbone_class.__qualname__ and is_related:
            with contextlib.suppress(PluginError):
                if extension.load() is backbone_class:
                    return extension
    return None


def optional_module(name: str, extra: str) -> Any:
    """Import a dependency that an optional extra installs.

    Args:
        name: The module's import name.
        extra: The selftrain extra to name in the error message, such as "text".

    Returns:
        The module.

    Raises:
        PluginError: The import failed.
    """
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise PluginError(
            f"The optional dependency {name} failed to import: {error}. In a clone of selftrain, "
            f'run: pip install ".[{extra}]"'
        ) from error


@contextlib.contextmanager
def loading_pretrained(description: str, extra: str) -> Iterator[Any]:
    """Enter a context for loading a Hugging Face model, with `transformers` warnings suppressed.

    Args:
        description: The model's description for error messages, such as "text encoder NAME".
        extra: The selftrain extra that installs `transformers`.

    Yields:
        The `transformers` module.

    Raises:
        PluginError: `transformers` is not installed.
        InputError: The block raised an exception other than a `SelftrainError`.
    """
    transformers = optional_module("transformers", extra)
    logging = transformers.logging
    verbosity, has_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()  # suppress warnings about unused special token ids
    if has_progress_bars:
        logging.disable_progress_bar()
        # That also disables the Hub's bars, without which a large download looks like a hang.
        optional_module("huggingface_hub.utils", extra).enable_progress_bars()
    try:
        yield transformers
    except SelftrainError:
        raise
    except Exception as error:  # the hub, safetensors and transformers share no exception class
        reason = str(error).strip().partition("\n")[0] or f"{type(error).__name__}."
        raise InputError(
            f"Cannot load the {description}: {reason} Pass a Hugging Face model id or directory "
            "with safetensors weights and no custom code."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bars:
            logging.enable_progress_bar()
