"""Each target is sent the request that was made for it."""

import threading

from resilience.testing import Error
from resilience.transport import preparation
from tests.support import HELLO, KEYS, LONG_429

UNSUPPORTED = Error(400, "Unsupported parameter: 'temperature' is not supported with this model.")


def test_a_repair_beside_a_hedge_loses_neither_request(chat, fake, monkeypatch):
    """The hedge's request is made on another thread, while the primary's is being mended."""
    is_mending, is_hedged = threading.Event(), threading.Event()
    for_primary, for_other = preparation.for_primary, preparation.for_other

    def mend_slowly(*arguments):
        is_mending.set()
        assert is_hedged.wait(30)
        return for_primary(*arguments)

    monkeypatch.setattr(preparation, "for_primary", mend_slowly)
    monkeypatch.setattr(preparation, "for_other", lambda *a: is_mending.wait(30) and for_other(*a))
    caller = chat(
        keys=1,
        chain=["spare/big"],
        real_time=True,
        base_delay_ms=1,
        hedging={"enabled": True, "after_ms": 30},
        repair={"parameters": "all"},
    )
    fake.script(UNSUPPORTED, LONG_429, provider="openai")
    fake.script(lambda _: is_hedged.set() or Error(503), provider="spare")
    assert caller.ask(temperature=0) == HELLO
    sent = {(request.provider, request.key) for request in fake.requests}
    assert sent == {("openai", KEYS[0]), ("spare", "spare-secret")}
