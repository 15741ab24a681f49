import contextlib

import pytest
import torch


@pytest.fixture
def get_current_gpu_index(monkeypatch):
    """Mock `torch.cuda.device`, and return a function that reads the selected index, at first 0."""
    index_stack = [0]

    @contextlib.contextmanager
    def select_device(device):
        index_stack.append(device.index)
        yield
        index_stack.pop()

    monkeypatch.setattr(torch.cuda, "device", select_device)
    return lambda: index_stack[-1]
