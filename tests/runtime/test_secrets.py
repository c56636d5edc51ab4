"""A key is cut out however a server spells it, and wherever a quotation ends."""

import json
import logging
import traceback
from urllib.parse import quote

import httpx
import openai
import pytest

import resilience
from resilience.testing import Raw

KEY = "Zm9vYmFyMTIz/NDU2Nzg5+MGFiY2RlZg=="
REFUSAL = json.dumps({"error": {"message": f"Incorrect API key provided: {KEY}"}})


@pytest.fixture(autouse=True)
def whole_log(caplog):
    caplog.set_level(logging.DEBUG, "resilience")


@pytest.mark.parametrize(
    "body",
    [
        REFUSAL.replace("/", r"\/"),
        REFUSAL.replace("=", r"\u003d"),
        REFUSAL.replace("+", r"\u002B"),
        REFUSAL.replace(KEY, quote(KEY)),
        "x" * 3980 + KEY,
    ],
    ids=["php", "gson", "dotnet", "url", "cut"],
)
def test_a_refusal_that_quotes_the_key(chat, fake, caplog, body):
    caller = chat(providers={"openai": {"credentials": KEY}})
    fake.script(Raw(401, body.encode(), headers={"content-type": "application/json"}))
    with resilience.track() as receipt, pytest.raises(openai.AuthenticationError) as caught:
        caller.ask()
    shown = "".join(traceback.format_exception(caught.value))
    assert KEY[:8] not in shown + caplog.text + receipt.attempts[0].failure.detail


def test_an_error_that_quotes_the_url(fake, caplog):
    api = {"base_url": fake.url, "api": "http", "credentials": KEY, "auth_query": "appid"}
    fake.script(lambda request: Raw(502, f"failed for {request.path}?{request.query}".encode()))
    policy = resilience.Resilience({"providers": {"weather": api}, "retry": {"max_retries": 0}})
    with policy, policy.wrap(httpx.Client()) as client:
        text = client.get(f"{fake.url}/today").text
    assert "appid=[redacted]" in text and KEY[:8] not in text + caplog.text
