"""Overwriting a file keeps its permissions."""

import stat

import pytest

from selftrain import Grounder, Moment, Prediction, write_predictions
from selftrain.backbones import Match
from selftrain.utils.filesystem import write_atomically


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_overwritten_model_and_predictions_keep_their_mode(tmp_path, mode):
    def write_files():
        Grounder.untrained(Match(), [4]).save(tmp_path)
        write_predictions(tmp_path / "p.jsonl", [Prediction(0, "a", "b", (Moment(0, 1, 1, 1),))])

    write_files()
    for path in tmp_path.iterdir():
        path.chmod(mode)
    write_files()
    assert [get_mode(path) for path in tmp_path.iterdir()] == [mode] * 3


def test_temporary_file_of_a_private_file_is_private(tmp_path):
    (tmp_path / "private").touch(mode=0o600)
    with write_atomically(tmp_path / "private") as temporary_path:
        temporary_path.write_text("content")
        assert get_mode(temporary_path) == 0o600
