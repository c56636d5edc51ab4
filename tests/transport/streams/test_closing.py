"""A stop button closes a response while another task or thread is still reading it."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

import resilience
from resilience.testing import Error, Raw, Reply
from tests.calls import runtimes
from tests.real_servers import PATIENCE, eventually
from tests.support import HELLO

runtime, loop, make = runtimes.runtime, runtimes.loop, runtimes.make
BROKEN = Reply(fault="drop", after=2)


def read_all(caller, stream):
    async def read():
        return [event async for event in stream]

    return caller.run(read()) if caller.flavour.is_async else list(stream)


@pytest.mark.parametrize(
    "steps",
    [
        [Reply(fault="stall", after=1)],
        [BROKEN, Error(503, retry_after=60)],
        [BROKEN, runtimes.STALL],
    ],
    ids=["reading", "waiting to resume", "resuming"],
)
def test_the_reader_gets_an_error_and_the_slot_is_free(make, fake, steps):
    caller = make(
        providers={"openai": {"max_in_flight": 1}},
        streams={"after_output": "resume"},
        base_delay_ms=1,
    )
    fake.script(*steps)
    stream = caller.run(caller.create(stream=True))
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read_all, caller, stream)
        eventually(
            lambda: len(fake.requests) == len(steps) and stream.response.num_bytes_downloaded
        )
        caller.run(stream.close())
        with pytest.raises(openai.APIConnectionError):
            reading.result(PATIENCE)
    assert caller.ask(model="other") == HELLO
    assert len(fake.requests) == len(steps) + 1


def test_a_download_that_is_closed_is_not_resumed(fake):
    def body():
        yield b"first half, "
        eventually(lambda: reading.done())

    fake.script(Raw(200, body(), headers={"etag": '"v1"'}))
    with resilience.Resilience() as policy, policy.wrap(httpx.Client()) as client:
        response = client.send(client.build_request("GET", f"{fake.url}/file"), stream=True)
        chunks = response.iter_raw()
        with ThreadPoolExecutor(1) as pool:
            assert next(chunks) == b"first half, "
            reading = pool.submit(next, chunks)
            response.close()
            with pytest.raises(resilience.IncompleteStream):
                reading.result(PATIENCE)
    assert len(fake.requests) == 1
