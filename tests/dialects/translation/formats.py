"""The formats' names, and short ways to call the translator."""

import itertools
from types import SimpleNamespace

import pytest

from resilience.fitting.fit import Destination, Original, fit

CHAT, RESPONSES, ANTHROPIC, GEMINI = APIS = (
    "openai-chat",
    "openai-responses",
    "anthropic-messages",
    "gemini",
)
PAIRS = list(itertools.permutations(APIS, 2))
MODELS = {
    CHAT: "gpt-4.1",
    RESPONSES: "gpt-4.1-mini",
    ANTHROPIC: "claude-sonnet-5",
    GEMINI: "gemini-3-pro",
}
HELLO = {
    CHAT: {"model": "m", "messages": [{"role": "user", "content": "Hi"}]},
    RESPONSES: {"model": "m", "input": "Hi"},
    ANTHROPIC: {"model": "m", "max_tokens": 99, "messages": [{"role": "user", "content": "Hi"}]},
    GEMINI: {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]},
}
every_pair = pytest.mark.parametrize(("source", "target"), PAIRS)
plain_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


def fitted(source, target, fields=None, *, model=None, stream=False, provider="p", **options):
    """A greeting with these fields added or replaced, as a fallback would be sent it."""
    request = Original(HELLO[source] | (fields or {}), source, stream)
    return fit(request, Destination(provider, "", (target,), model or MODELS[target], **options))


def carry(*arguments, **options):
    """The same, with the way back for the reply."""
    sent = fitted(*arguments, **options)
    back = sent.translation
    return SimpleNamespace(
        body=sent.body, dropped=sent.dropped, reply=back.reply, stream=back.stream
    )


def relay(translation, events):
    stream = translation.stream()
    return [out for event in events for out in stream.feed(event)] + stream.finish()
