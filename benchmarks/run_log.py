"""The log of completed runs, which makes a benchmark resumable."""

import json
from pathlib import Path
from typing import Any


class RunLog:
    """Results by run name, in a JSON Lines file."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self._path = path
        self.results: dict[str, Any] = dict(map(json.loads, path.read_text().splitlines()))

    def add_result(self, name: str, result: Any) -> None:
        self.results[name] = result
        with self._path.open("a") as file:
            print(json.dumps([name, result]), file=file)
