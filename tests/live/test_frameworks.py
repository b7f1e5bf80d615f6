"""Both adapters against real servers."""

import pytest

from routefit_core import read_session
from routefit_core.wire.frames import BLOCK_OPENING
from tests.support.frameworks import FRAMEWORKS, MODES, SEEING_THE_CHAIN
from tests.support.texts import chat, text

pytestmark = pytest.mark.parametrize("mode", MODES)


@pytest.mark.parametrize("framework", SEEING_THE_CHAIN)
def test_one_doomed_call_in_ten_turns_and_a_trim_lets_the_route_back(framework, mode, small, large, caplog):
    caplog.set_level("INFO", "routefit")
    host = framework([(server.model, server.url) for server in (small, large)], mode)
    for turn in range(10):
        assert host.say(text("english", 12_000 if turn == 0 else 50, turn)) == "ok"
    assert (caplog.text.count("refused as too long"), caplog.text.count("skip")) == (1, 9)
    host.trim(2)
    host.say("more")
    assert f"{small.url}: served" in caplog.text


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_lone_small_route_serves_a_300_kb_reference(framework, mode, medium):
    host = framework([(medium.model, medium.url)], mode, sessions={"old": chat("chinese", 300, 1_000)})
    assert host.say(asked := "What did @[we](session:old) decide?") == "ok"
    assert host.saved().count(BLOCK_OPENING) == 1
    assert read_session("a", host.history()).unwrap().messages[0].text == asked
