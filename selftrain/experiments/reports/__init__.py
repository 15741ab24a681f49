"""Reports of a comparison: terminal tables, JSON, CSV, LaTeX and one HTML page."""

import json
from pathlib import Path

from selftrain.experiments.reports.html import render_html
from selftrain.experiments.reports.tables import render_csv, render_latex
from selftrain.experiments.results import Comparison
from selftrain.utils.filesystem import PathLike, write_atomically

REPORT_RENDERERS = {
    "results.json": lambda value: json.dumps(value.as_json(), indent=1, allow_nan=False) + "\n",
    "results.csv": render_csv,
    "results.tex": render_latex,
    "report.html": render_html,
}


def write_reports(comparison: Comparison, output_directory: PathLike) -> None:
    for name, render in REPORT_RENDERERS.items():
        with write_atomically(Path(output_directory) / name) as temporary_path:
            temporary_path.write_text(render(comparison), encoding="utf-8", newline="")
