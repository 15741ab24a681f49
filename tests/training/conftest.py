import functools
import json
import os
import socket

import pytest

from tests.toys import fit_toy_model, run_in_processes


@pytest.fixture
def loopback_port(monkeypatch):
    """A free TCP port on the loopback interface, to which gloo is restricted."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return port


@pytest.fixture
def run_two_ranks(loopback_port, tmp_path):
    """A function that runs `rank_function(rank)` under torchrun's environment in two processes."""

    def run_rank(rank_function, rank):
        os.environ.update(
            MASTER_ADDR="127.0.0.1", MASTER_PORT=loopback_port, WORLD_SIZE="2", RANK=str(rank)
        )
        (tmp_path / f"{rank}.json").write_text(json.dumps(rank_function(rank)))

    def run_ranks(rank_function, expected_exit_codes=(0, 0)):
        fit_toy_model(rounds=0)  # so that both inherit the imports
        rank_targets = (functools.partial(run_rank, rank_function, rank) for rank in range(2))
        assert run_in_processes(*rank_targets) == list(expected_exit_codes)
        return [json.loads(path.read_text()) for path in sorted(tmp_path.glob("?.json"))]

    return run_ranks
