"""Corrupted and malicious stores raise InputError and cannot access other files."""

import pickle
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from numpy.lib import format as npy

from selftrain import InputError, open_features
from selftrain.io.features import arrays

CONSTANT_FRAMES = np.ones((50, 40), np.float32)


class FileCreatingPayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("name", "save_payload"),
    [
        ("a.pt", lambda path, payload: torch.save(payload, path)),
        ("a.pt", lambda path, payload: path.write_bytes(pickle.dumps(payload, 2))),
        ("a.npy", lambda path, payload: np.save(path, np.array([[payload]]))),
        ("a.npy", lambda path, payload: path.write_bytes(pickle.dumps(payload))),
        ("a.npz", lambda path, payload: np.savez(path, features=np.array([[payload]]))),
    ],
)
def test_pickle_payload_is_not_executed(tmp_path, name, save_payload):
    save_payload(tmp_path / name, FileCreatingPayload(tmp_path / "ran"))

    with pytest.raises(InputError, match=name) as error:
        open_features(tmp_path)

    assert not (tmp_path / "ran").exists()
    assert "weights_only" not in str(error.value)


@pytest.mark.parametrize("layout", ["flat", "archive", "h5", "npy", "npz", "pt"])
@pytest.mark.parametrize("size_fraction", [0, 0.02, 0.9])
def test_truncated_file_error_includes_file_name(write_store, layout, size_fraction):
    source = write_store(layout, {"a": CONSTANT_FRAMES})
    path = next(source.iterdir()) if source.is_dir() else source
    content = path.read_bytes()
    path.write_bytes(content[: int(size_fraction * len(content))])

    with pytest.raises(InputError, match=path.name):
        open_features(source)


def test_empty_or_missing_store_is_rejected(write_store, tmp_path):
    for source in (write_store("flat", {}), tmp_path, {}, []):
        with pytest.raises(InputError, match="is empty"):
            open_features(source)
    with pytest.raises(InputError, match="Check the path"):
        open_features(tmp_path / "typo.h5")


@pytest.mark.parametrize("video", ["link", "soft", "group", "through/secret", "virtual", "raw"])
def test_hdf5_never_reads_another_file(write_store, tmp_path, video):
    external_path = write_store("flat", {"secret": CONSTANT_FRAMES}, "outside.h5")
    CONSTANT_FRAMES.tofile(tmp_path / "raw")
    path = write_store("flat", {"a": CONSTANT_FRAMES})
    with h5py.File(path, "a") as file:
        file["link"] = h5py.ExternalLink(external_path, "/secret")
        file["through"] = h5py.ExternalLink(external_path, "/")
        file["soft"] = h5py.SoftLink("/through/secret")
        file["group/features"] = h5py.ExternalLink(external_path, "/secret")
        layout = h5py.VirtualLayout(CONSTANT_FRAMES.shape, "f4")
        layout[:] = h5py.VirtualSource(external_path, "secret", CONSTANT_FRAMES.shape)
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset(
            "raw",
            CONSTANT_FRAMES.shape,
            "f4",
            external=[(tmp_path / "raw", 0, CONSTANT_FRAMES.nbytes)],
        )

    with pytest.raises(InputError, match="points to data in another file"):
        open_features(path).read(video)


def test_soft_links_are_followed_and_cycles_are_rejected(write_store):
    path = write_store("flat", {"g/a": CONSTANT_FRAMES})
    with h5py.File(path, "a") as file:
        file["alias"] = h5py.SoftLink("/g/a")
        file["loop"] = h5py.SoftLink("loop")
        file["g/cycle"] = file["g"]
    features = open_features(path)

    np.testing.assert_array_equal(features.read("alias"), CONSTANT_FRAMES)
    assert "absent" not in features
    with pytest.raises(InputError, match="soft link cycle"):
        features.read("loop")


@pytest.mark.parametrize("record", [np.bytes_("{"), [1, 2], 3])
def test_corrupted_extractor_record_error_includes_file_name(write_store, record):
    path = write_store("flat", {"a": CONSTANT_FRAMES})
    with h5py.File(path, "a") as file:
        file.attrs["selftrain"] = record

    with pytest.raises(InputError, match=f"{path.name} could not be read"):
        open_features(path)


def test_variable_length_string_attribute_is_rejected(write_store):
    """A corrupted variable-length string can hang the HDF5 library."""
    path = write_store("flat", {"a": CONSTANT_FRAMES})
    with h5py.File(path, "a") as file:
        file.attrs["selftrain"] = '{"format": 1}'

    with pytest.raises(InputError, match="fixed-length string"):
        open_features(path)


def test_groups_nested_above_the_limit_are_rejected(write_store):
    with pytest.raises(InputError, match="nests groups above the limit"):
        open_features(write_store("flat", {"g/" * 150 + "a": CONSTANT_FRAMES}))


@pytest.mark.parametrize("layout", ["flat", "npy"])
def test_video_id_is_not_interpreted_as_path(write_store, tmp_path, layout):
    np.save(tmp_path / "secret.npy", CONSTANT_FRAMES)
    features = open_features(write_store(layout, {"a": CONSTANT_FRAMES}))

    for video in ("../secret", "..\\secret", str(tmp_path / "secret"), "/a", ".", "a\0", "a/"):
        assert video not in features


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((10**9, 10**6), "above the limit of 10,000,000 rows"),
        ((10**6, 1000), "declares 4,000,000,000"),
    ],
)
def test_huge_declared_shape_is_rejected_before_any_allocation(tmp_path, shape, message):
    with (tmp_path / "a.npy").open("wb") as file:
        npy.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(tmp_path / "b.npz", "w") as archive:
        archive.write(tmp_path / "a.npy", "features.npy")
    with h5py.File(tmp_path / "c.h5", "w") as file:
        file.create_dataset("feature", shape, "f4", chunks=(1, 8))
    torch.save(torch.zeros(1, 1).expand(shape), tmp_path / "d.pt")
    np.save(tmp_path / "e.npy", CONSTANT_FRAMES)
    features = open_features(tmp_path)

    for video in "abcd":
        with pytest.raises(InputError, match=message):
            features.read(video)


def test_compression_bomb_is_rejected_while_normal_compression_is_read(write_store, monkeypatch):
    monkeypatch.setattr(arrays, "COMPRESSION_CHECK_MIN_BYTES", 2**10)
    random_frames = np.random.default_rng(0).normal(size=(5000, 40)).astype(np.float32)
    directory = write_store("npz", {"a": random_frames, "bomb": 0 * abs(random_frames)})
    torch.save(torch.zeros(5000, 40), directory.parent / "plain.pt")
    with (
        zipfile.ZipFile(directory.parent / "plain.pt") as uncompressed_archive,
        zipfile.ZipFile(directory / "packed.pt", "w", zipfile.ZIP_DEFLATED) as compressed_archive,
    ):
        for name in uncompressed_archive.namelist():
            compressed_archive.writestr(name, uncompressed_archive.read(name))
    features = open_features(directory)

    np.testing.assert_array_equal(features.read("a"), random_frames)
    for video in ("bomb", "packed"):
        with pytest.raises(InputError, match="above the limit of 100 to 1"):
            features.read(video)
