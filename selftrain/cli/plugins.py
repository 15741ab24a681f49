"""`selftrain plugins`."""

from selftrain.cli.options import AsJson
from selftrain.errors import PluginError
from selftrain.utils.console import print_json, print_stdout, print_table
from selftrain.utils.registry import Extension, list_extensions, load_extension


def run(as_json: AsJson = False) -> None:
    """List the installed backbones, methods and other extensions, with their import errors."""
    records = [
        {
            "kind": extension.kind,
            "name": extension.name,
            "package": extension.package,
            "version": extension.version,
            "object": extension.entry_point.value,
            "error": _get_import_error(extension),
        }
        for extension in list_extensions()
    ]
    if as_json:
        print_json({"plugins": records})
        return
    columns = ["kind", "name", "package", "version"]
    print_table(
        [*columns, "status"],
        ([*map(record.get, columns), "FAILED" if record["error"] else "ok"] for record in records),
    )
    for error in dict.fromkeys(record["error"] for record in records if record["error"]):
        print_stdout(error)


def _get_import_error(extension: Extension) -> str | None:
    try:
        load_extension(extension.kind, extension.name)
    except PluginError as error:
        return str(error)
    return None
