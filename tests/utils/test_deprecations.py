"""The pytest configuration turns deprecation warnings caused by our packages into errors."""

import warnings

import pytest


@pytest.mark.parametrize("category", [DeprecationWarning, PendingDeprecationWarning, FutureWarning])
@pytest.mark.parametrize("module", ["selftrain.core.batch", "selftrain_backbones.cpl"])
def test_deprecation_warning_raises_when_caused_by_project_module(category, module):
    with pytest.raises(category):
        warnings.warn_explicit("deprecated", category, "file.py", 1, module=module)
