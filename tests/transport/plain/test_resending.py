import contextlib

import httpx
import pytest

import resilience
from resilience.testing import Drop, Error, FakeProvider, Raw


@pytest.mark.parametrize("failure", [Error(503), Drop()], ids=["503", "drop"])
def test_only_safe_requests_are_sent_again(web, fake, failure):
    fake.always(failure)

    def count(method, **options):
        fake.requests.clear()
        web.policy.reset()
        with contextlib.suppress(web.library.RemoteProtocolError):
            assert web.send(method, **options).status_code == 503
        return len(fake.requests)

    expected = {"GET": 3, "HEAD": 3, "OPTIONS": 3, "PUT": 3, "DELETE": 3, "POST": 1, "PATCH": 1}
    assert {method: count(method) for method in expected} == expected
    assert count("POST", headers={"Idempotency-Key": "1"}) == 3
    web.start(resend_unsafe=True)
    assert count("POST") == 3


def test_a_post_that_was_not_processed_is_sent_again(web, fake):
    fake.script(Error(429, retry_after=1))
    assert web.send("POST", json={"n": 1}).status_code == 200
    assert [request.json for request in fake.requests] == [{"n": 1}] * 2

    with FakeProvider() as gone:
        pass
    with resilience.track() as receipt, pytest.raises(web.library.ConnectError):
        web.send("POST", gone.url)
    assert len(receipt.attempts) == 3


def test_an_unconfigured_api_with_a_path_like_an_llms_is_plain(web, fake, abroad):
    abroad.always(Error(500))
    assert web.send("POST", f"{abroad.url}/v1/messages", json={"to": "you"}).status_code == 500
    assert len(abroad.requests) == 1


def test_a_success_that_looks_like_an_error_is_untouched(web, fake):
    body = b'{"error": {"message": "rate limit exceeded"}}'
    fake.script(Raw(200, body, headers={"content-type": "application/json"}))
    response = web.send()
    assert (response.status_code, response.content, len(fake.requests)) == (200, body, 1)


def test_a_spent_upload_is_not_sent_again_without_its_account_header(web, fake):
    web.start({"uploads": {"max_replay_bytes": 10}}, credentials=["pooled-secret"])
    fake.script(Error(401, "OpenAI-Organization header should match organization for API key"))

    async def pieces():
        yield b"a" * 20

    def upload():
        content = pieces() if web.is_async else iter([b"a" * 20])
        return web.send("POST", content=content, headers={"openai-organization": "other"})

    assert [upload().status_code, upload().status_code] == [401, 200]
    assert [request.body for request in fake.requests] == [b"a" * 20] * 2
    assert "openai-organization" not in fake.requests[1].headers


def test_stated_waits_are_obeyed(web, fake, clock):
    def github():
        reset = str(round(clock.time()) + 30)
        headers = {"x-ratelimit-remaining": "0", "x-ratelimit-reset": reset}
        return Error(403, "API rate limit exceeded for user ID 1.", headers=headers)

    for make in (
        github,
        lambda: Error(403, "You have exceeded a secondary rate limit.", retry_after=30),
        lambda: Error(429, headers={"ratelimit-remaining": "0", "ratelimit-reset": "30"}),
        lambda: Error(429, headers={"ratelimit": '"default";r=0;t=30'}),
        lambda: Error(429, headers={"ratelimit": "limit=10, remaining=0, reset=30"}),
    ):
        web.policy.reset()
        step, began = make(), clock.monotonic()
        fake.script(step)
        assert web.send("POST").status_code == 200, step
        assert 29 <= clock.monotonic() - began <= 32, step  # on the fake clock


def test_a_message_that_only_names_a_model_is_no_generation(fake, clock):
    spare = {"base_url": f"{fake.url}/spare", "api": "anthropic-messages", "credentials": "key"}
    config = {"providers": {"spare": spare}, "retry": {"fallback_chains": {"default": ["spare/m"]}}}
    fake.always(Error(500))
    with resilience.Resilience(config, clock=clock).wrap(httpx.Client(base_url=fake.url)) as client:
        assert client.post("/messages", json={"model": "Civic", "to": "buyer"}).status_code == 500
    assert len(fake.requests) == 1
