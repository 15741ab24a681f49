import subprocess
import sys

import pytest

from selftrain.utils.submodules import import_submodule


def test_tokenizer_and_tagger_do_not_import_their_packages():
    program = """
import sys
from selftrain.utils.submodules import import_submodule
tokenizer = import_submodule("nltk.tokenize.destructive").NLTKWordTokenizer()
assert tokenizer.tokenize("a man's dog") == ["a", "man", "'s", "dog"]
assert import_submodule("textblob.en").parser.find_tags(["dog"]) == [["dog", "NN"]]
assert not [name for name in sys.modules if name.startswith(("nltk", "textblob", "scipy"))]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_module_that_needs_its_package_is_imported_normally(tmp_path, monkeypatch):
    (package := tmp_path / "package_with_constant").mkdir()
    (package / "__init__.py").write_text("VALUE = 7")
    (package / "child.py").write_text("from package_with_constant import VALUE")
    monkeypatch.syspath_prepend(tmp_path)
    assert import_submodule("package_with_constant.child").VALUE == 7
    with pytest.raises(ModuleNotFoundError):
        import_submodule("package_with_constant.missing")
