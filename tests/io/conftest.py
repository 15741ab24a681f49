import h5py
import numpy as np
import pytest
import torch


@pytest.fixture(scope="module")
def write_file(tmp_path_factory):
    """Return a function that writes text or bytes to a file, by default without an extension."""
    directory = tmp_path_factory.mktemp("files")

    def write_content(content, name="rows"):
        path = directory / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


def _write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[name] = array
    return path


def _write_archive(path, arrays):
    np.savez(path.with_suffix(".npz"), **arrays)
    return path.with_suffix(".npz")


def _create_directory_writer(save_array):
    def write_directory(path, arrays):
        for video, array in arrays.items():
            (path / video).parent.mkdir(parents=True, exist_ok=True)
            save_array(f"{path}/{video}", array)
        return path

    return write_directory


STORE_WRITERS = {
    "memory": lambda path, arrays: arrays,
    "flat": _write_hdf5,
    "nested": lambda path, arrays: _write_hdf5(
        path, {f"{video}/c3d_features": array for video, array in arrays.items()}
    ),
    "archive": _write_archive,
    "h5": _create_directory_writer(
        lambda stem, array: _write_hdf5(f"{stem}.h5", {"feature": array})
    ),
    "npy": _create_directory_writer(lambda stem, array: np.save(f"{stem}.npy", array)),
    "i3d": _create_directory_writer(
        lambda stem, array: np.save(f"{stem}.mp4.npy", array[:, None, None])
    ),
    "npz": _create_directory_writer(
        lambda stem, array: np.savez_compressed(f"{stem}.npz", features=array, fps=2)
    ),
    "pt": _create_directory_writer(
        lambda stem, array: torch.save(torch.from_numpy(array), f"{stem}.pt")
    ),
}


@pytest.fixture
def write_store(tmp_path):
    """Return a function that saves arrays in a layout and returns an `open_features` source."""
    return lambda layout, arrays, name="features": STORE_WRITERS[layout](tmp_path / name, arrays)


@pytest.fixture(params=STORE_WRITERS)
def store_layout(request):
    return request.param
