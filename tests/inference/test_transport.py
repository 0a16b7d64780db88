import asyncio

import orjson
from hypothesis import given
from hypothesis import strategies as st

from inference.transport import Server

PAYLOADS = [orjson.dumps(value) for value in ("é 🙂", "two\nlines", "data: inside", "\u2028")]


@given(st.sampled_from([b"\n", b"\r\n"]), st.sampled_from([b"data: ", b"data:"]), st.integers(1, 40))
def test_events_arrive_whole_however_the_network_splits_them(newline, prefix, size):
    stream = b"".join(b": ping" + newline + prefix + payload + newline * 2 for payload in PAYLOADS)

    async def handle_connection(reader, writer):
        await reader.readuntil(b"{}")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\nConnection: close\r\n\r\n")
        for start in range(0, len(stream), size):
            writer.write(stream[start : start + size])
            for _ in range(4):  # so that the client reads this piece alone
                await asyncio.sleep(0)
        writer.close()

    async def read_events():
        async with await asyncio.start_server(handle_connection, "127.0.0.1", 0) as listener:
            server = Server(f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}", "", "The server", 60)
            return [data async for data in server.stream_data("/", b"{}")]

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        assert runner.run(read_events()) == PAYLOADS
