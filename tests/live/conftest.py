import pytest

from tests.support.llama import Llama, Ollama


@pytest.fixture(scope="session")
def small():
    with Llama("smol", 2_048) as server:
        yield server


@pytest.fixture(scope="session")
def large():
    with Llama("gpt2", 32_768) as server:
        yield server


@pytest.fixture(scope="session")
def medium():
    with Llama("smol", 8_192) as server:
        yield server


@pytest.fixture(scope="session")
def ollama(tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama"), 2_048) as server:
        server.model = "smol"
        server.create(server.model)
        yield server
