import pytest
from hypothesis import given
from hypothesis import strategies as st

from routefit_core import Ledger, Route
from routefit_core.fallback.evidence import Counted, Evidence, Fingerprint, Refused, StatedLimit
from routefit_core.fallback.ledger import MAX_LEDGER_BYTES
from tests.support.strategies import routes, windows

VERSION_1 = (
    '{"version":1,"evidence":[{"route":["local","small","http://127.0.0.1:8080/v1"],"digest":"00ff00ff00ff00ff",'
    '"length":3,"at":1798871486,"refused":[false,512],"limit":[2048,1798871400]},'
    '{"route":["openai","gpt-5",null],"digest":"0123456789abcdef","length":5,"at":1798871487,"mid_turn":true,'
    '"tokens":4321}]}'
)
times = st.integers(0, 4_000_000_000)
evidence = st.builds(
    Evidence,
    routes,
    st.builds(Fingerprint, st.binary(min_size=8, max_size=8).map(bytes.hex), st.integers(1, 99_999), st.booleans()),
    st.builds(Counted, windows) | st.builds(Refused, st.booleans(), st.none() | windows),
    times,
    st.none() | st.builds(StatedLimit, windows, times),
)


def test_a_version_1_ledger_opens_whole():
    ledger = Ledger.from_json(VERSION_1).unwrap()
    small = Route("local", "small", "http://127.0.0.1:8080/v1")
    assert ledger.evidence == (
        Evidence(
            small,
            Fingerprint("00ff00ff00ff00ff", 3, False),
            Refused(False, 512),
            1798871486,
            StatedLimit(2048, 1798871400),
        ),
        Evidence(Route("openai", "gpt-5"), Fingerprint("0123456789abcdef", 5, True), Counted(4321), 1798871487),
    )
    assert ledger.to_json() == VERSION_1


@given(st.lists(evidence))
def test_a_ledger_keeps_each_route_s_latest_evidence_and_round_trips_small(recorded):
    ledger = Ledger()
    for one in recorded:
        ledger = ledger.record(one)
    latest = {one.route: one for one in recorded}
    assert {route: ledger.get(route) for route in latest} == latest
    assert ledger.get(Route("never", "seen")) is None
    assert Ledger.from_json(ledger.to_json().encode()).unwrap() == ledger
    # Routes here have short names. This leaves room for 100 characters more of them.
    assert len(ledger.to_json()) <= 200 * max(1, len(latest))


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (VERSION_1[:-9], "is damaged: 'Input data was truncated'"),
        ('{"version":2,"evidence":{"new":1}}', "has format version 2, and this routefit reads version 1"),
        ('{"version":1}', "is damaged"),
        (VERSION_1.replace("4321", "-1"), "is damaged: 'Expected `int` >= 1"),
        (VERSION_1.replace(',"tokens":4321', ""), "an entry needs either 'tokens' or 'refused'"),
        (VERSION_1.replace('"length":3', '"length":3,"tokens":5'), "an entry needs either"),
        (
            VERSION_1.replace('"openai","gpt-5",null', '"local","small","http://127.0.0.1:8080/v1"'),
            "'a route is listed twice'",
        ),
        (VERSION_1.replace('"gpt-5"', '""'), "printable"),
        ('{"version":1,"evidence":' + "[" * 99_999, "is damaged"),
        ("\ud800", "is damaged"),
        (" " * MAX_LEDGER_BYTES, "is damaged"),
        (" " * (MAX_LEDGER_BYTES + 1), "at most 1 MiB"),
        (None, "a stored ledger is JSON text"),
    ],
    ids=range(13),
)
def test_a_damaged_or_unknown_ledger_is_a_clear_failure(stored, cause):
    assert cause in str(Ledger.from_json(stored).failure())
