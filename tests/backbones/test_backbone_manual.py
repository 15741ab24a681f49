"""The backbone pages' examples run, and docs/layers.md lists every exported layer."""

import re
import sys

import pytest

from selftrain.testing import check_backbone
from selftrain_backbones import layers
from tests.manual import get_code_blocks, read_page

PAGE = "docs/layers.md"


def test_example_backbone_passes_every_conformance_check_and_trains(tmp_path, monkeypatch):
    module_source, script = get_code_blocks(PAGE, "python")
    (tmp_path / "laplace.py").write_text(module_source, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    reports = []

    def record_report(backbone):
        reports.append(check_backbone(backbone))
        return reports[-1]

    monkeypatch.setattr("selftrain.testing.check_backbone", record_report)
    namespace = {}
    try:
        exec(script, namespace)
    finally:
        sys.modules.pop("laplace", None)

    (report,) = reports
    assert not report.skipped
    assert namespace["model"].backbone.settings.proposals == 4


def test_page_documents_every_exported_name():
    documented_names = set(re.findall(r"`(\w+)", read_page(PAGE)))

    assert set(layers.__all__) <= documented_names


@pytest.mark.parametrize("name", ["cpl", "cnm", "sqrt", "wstan"])
def test_backbone_page_examples_run(name):
    namespace = {}

    for source in get_code_blocks(f"docs/backbones/{name}.md", "python"):
        exec(source, namespace)

    assert type(namespace["model"].backbone).__name__ == name.upper()
