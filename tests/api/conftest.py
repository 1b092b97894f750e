import pytest

from tests.support.servers import REAL_MODEL, Server


@pytest.fixture(scope="package")
def server():
    """The real model on four ranks. Nothing that these tests send may reach a rank unchecked."""
    with Server(REAL_MODEL, "--tp", 4, "--max-model-len", 4096, "--max-num-batched-tokens", 100) as server:
        yield server.ready()
        assert server.incidents() == []
        assert "Traceback" not in server.log


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client
