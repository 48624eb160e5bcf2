import asyncio
import socket
import threading

import pytest

from drmaapool.system.framing import MessageSocket, frame, read_frame, read_frame_async


@pytest.fixture
def ends():
    left, right = socket.socketpair()
    with left, right:
        yield left, right


def test_messages_of_several_threads_arrive_whole(ends):
    sender, receiver = map(MessageSocket, ends)
    messages = [bytes([n]) * 1_000_000 for n in range(4)]
    for message in messages:
        threading.Thread(target=sender.send, args=(message,)).start()
    assert sorted(receiver.receive(timeout=60) for _ in messages) == messages
    with pytest.raises(TimeoutError):
        receiver.receive(timeout=0)


def test_a_dead_peer_shows_on_receiving_only(ends):
    ours = MessageSocket(ends[0])
    ends[1].close()
    ours.send("lost")
    with pytest.raises(EOFError):
        ours.receive()


def test_both_readers_take_empty_frames_and_refuse_torn_ones(ends):
    data = frame(b"") + frame(b"whole") + frame(b"torn")[:-1]
    ends[0].sendall(data)
    ends[0].close()
    assert [read_frame(ends[1]), read_frame(ends[1])] == [b"", b"whole"]
    with pytest.raises(EOFError):
        read_frame(ends[1])

    async def read():
        reader = asyncio.StreamReader()
        reader.feed_data(data)
        reader.feed_eof()
        assert [await read_frame_async(reader), await read_frame_async(reader)] == [b"", b"whole"]
        with pytest.raises(EOFError):
            await read_frame_async(reader)

    asyncio.run(read())
