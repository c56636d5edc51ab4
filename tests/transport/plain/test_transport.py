import asyncio

import httpx
import httpx2
import pytest

from resilience import Resilience, UnsupportedClient
from resilience.testing import Error


@pytest.mark.parametrize("exempt", [False, True])
def test_the_transport_honours_the_proxy_variables(web, fake, abroad, monkeypatch, exempt):
    monkeypatch.setenv("HTTP_PROXY", abroad.url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1" if exempt else "")
    web.client = web.kind(transport=web.policy.transport())
    used, unused = (fake, abroad) if exempt else (abroad, fake)
    used.script(Error(503))
    assert web.send(path=fake.url).status_code == 200
    assert (len(used.requests), len(unused.requests)) == (2, 0)


def test_one_transport_serves_both_libraries_and_two_event_loops(fake, clock):
    transport = Resilience(clock=clock).transport()
    for library in (httpx, httpx2):
        client = library.AsyncClient(transport=transport)
        for _ in range(2):
            fake.script(Error(503))
            assert asyncio.run(client.get(fake.url)).status_code == 200
        assert library.Client(transport=transport).get(fake.url).status_code == 200
    assert len(fake.requests) == 10


def test_the_other_librarys_transport_is_refused(web, fake):
    other = httpx if web.library is httpx2 else httpx2
    web.client = web.kind(transport=web.policy.transport(other.HTTPTransport(verify=False)))
    with pytest.raises(UnsupportedClient, match=web.library.__name__):
        web.send(path=fake.url)


@pytest.mark.parametrize("mounted", [False, True])
def test_wrapping_replaces_a_policys_transport(web, fake, clock, mounted):
    transport = Resilience(clock=clock).transport()
    options = {"mounts": {"http://": transport}} if mounted else {"transport": transport}
    web.client = web.policy.wrap(web.kind(verify=False, **options))
    fake.always(Error(503))
    assert web.send(path=fake.url).status_code == 503
    assert len(fake.requests) == 3


def test_changes_to_a_wrapped_client_do_not_reach_the_original(web):
    original = web.kind(verify=False, headers={"a": "1"}, cookies={"a": "1"})
    wrapped = web.policy.wrap(original)
    wrapped.headers["b"] = wrapped.cookies["b"] = "2"
    wrapped.event_hooks["request"].append(print)
    assert (wrapped.headers["a"], wrapped.cookies["a"]) == ("1", "1")
    assert "b" not in {*original.headers, *original.cookies}
    assert not original.event_hooks["request"]


def test_a_subclass_with_a_finaliser_keeps_its_behaviour(web, fake):
    class Mine(web.kind):
        def build_request(self, method, url, **options):
            return super().build_request(method, f"{fake.url}/mine", **options)

        def __del__(self):
            finalised.append(id(self))

    finalised = []
    original = Mine(verify=False)
    web.client = web.policy.wrap(original)
    assert isinstance(web.client, Mine)
    assert web.send().url.path == "/mine"
    web.start()
    assert not finalised


def test_a_subclass_that_picks_its_own_transport_is_refused(web):
    class Mine(web.kind):
        def _transport_for_url(self, url):
            return web.library.MockTransport(print)

    with pytest.raises(UnsupportedClient):
        web.policy.wrap(Mine(verify=False))


def test_closing_a_wrapped_client_frees_its_connection(web):
    stream = web.send().extensions["network_stream"]
    socket = stream.get_extra_info("socket")
    assert socket.fileno() >= 0
    web.close(web.client)
    assert socket.fileno() == -1


def test_what_is_no_transport_is_refused(web):
    with pytest.raises(UnsupportedClient, match="is not an httpx or httpx2 transport"):
        web.policy.transport(web.client)
