"""A channel delivers each message once and in order, wherever its connections break."""

import asyncio
import random

import pytest

from drmaapool.protocol import budget
from drmaapool.protocol.budget import ByteBudget
from drmaapool.protocol.calling import Caller, answer
from drmaapool.protocol.channel import Channel
from drmaapool.protocol.messages import Dismiss
from drmaapool.system.polling import wait_until_async
from tests.scripts import run_script

pytestmark = pytest.mark.compat

MB = 1024**2


class Ends:
    """A caller and the channel that answers it, each with what it has received."""

    async def __aenter__(self):
        from distributed.comm import connect, listen

        self.called, self.answered, self.releases, self.comms = [], [], [], []
        self.channel = Channel(self._receive, ByteBudget())
        self._listener = await listen("tcp://127.0.0.1:0", self._serve)
        address = self._listener.contact_address
        self.caller = Caller(address, {}, {}, lambda m, frames, _: self.called.append((m, frames)))
        self._serving = asyncio.ensure_future(self.caller.serve(await connect(address)))
        return self

    async def __aexit__(self, *exception):
        self.channel.post(Dismiss())
        await asyncio.wait_for(self._serving, 30)
        self._listener.stop()

    async def _serve(self, comm):
        self.comms.append(comm)
        try:
            await answer(comm, self.channel, (await comm.read())["received"], 1000)
        except OSError:
            comm.abort()

    def _receive(self, message, frames, release):
        self.answered.append((message, frames))
        self.releases += filter(None, [release])


@pytest.mark.parametrize("seed", range(3))
def test_messages_outlast_broken_connections(seed):
    chance = random.Random(seed)
    sizes = [chance.choice([[], [1], [70_000, 3], [300_000], [5, 9 * MB]]) for _ in range(40)]
    sent = [(n, [bytes([n]) * size for size in each]) for n, each in enumerate(sizes)]

    async def send_all(channel):
        for message, frames in sent:
            await channel.send(message, frames)

    async def story():
        async with Ends() as ends:
            sending = asyncio.gather(send_all(ends.channel), send_all(ends.caller.channel))
            while len(ends.called) + len(ends.answered) < 2 * len(sent):
                await asyncio.sleep(0)
                while ends.releases:
                    ends.releases.pop()()
                if ends.comms and len(ends.comms) < 12 and chance.random() < 0.03:
                    chance.choice([ends.comms[-1].abort, ends.caller.channel.hang_up])()
            await sending
        assert len(ends.comms) > 3
        assert ends.called == ends.answered == sent

    asyncio.run(story())


def test_large_messages_wait_for_room_and_small_ones_pass(monkeypatch):
    monkeypatch.setattr(budget, "_BYTES", 3 * MB)

    async def story():
        async with Ends() as ends:
            send = ends.caller.channel.send
            sending = asyncio.gather(*(send(n, [bytes(2 * MB)]) for n in range(3)))
            for count in (1, 2, 3):
                assert await wait_until_async(lambda: ends.releases, 30)
                await send("small", [])
                assert await wait_until_async(lambda: ends.answered[-1][0] == "small", 30)
                assert len(ends.answered) == 2 * count
                ends.releases.pop()()
            await sending

    asyncio.run(story())


def test_a_channel_with_unsent_views_can_be_collected(tmp_path):
    script = """
        import gc
        from drmaapool.protocol.channel import Channel

        frame = memoryview(bytearray(100_000))
        channel = Channel(print)
        channel.post("unacknowledged", [frame])
        channel._next_packet()
        channel.post("waiting", [frame])
        channel.cycle = channel
        del channel, frame
        gc.collect()
    """
    assert run_script(tmp_path, script).stderr == ""
