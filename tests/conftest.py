import os
from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings

from tests.support.apis import APIS, WAYS, Api
from tests.support.offline import keep_peers_offline
from tests.support.provider import Provider

keep_peers_offline()

_shared = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=100, **_shared)
settings.register_profile("deep", max_examples=5_000, **_shared)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """A busy machine must not pass for a store or a server that hangs. A test of that sets its own wait."""
    monkeypatch.setattr("routefit.services.store.WAIT_SECONDS", 60)
    monkeypatch.setattr("routefit.services.capacity.WAIT_SECONDS", 60)


@pytest.fixture
def provider():
    with Provider() as running:
        yield running


@pytest.fixture(params=[(name, way) for name in APIS for way in WAYS], ids="-".join)
def api(request):
    with closing(Api(*request.param)) as opened:
        yield opened
