import asyncio
import socket

from drmaapool.ssh.tunnels import Tunnels


class ChannelInMemory:
    def post(self, message, frames=()):
        asyncio.get_running_loop().call_soon(self.other_end.receive, message, list(frames))

    async def wait_for_room(self):
        pass


def test_a_connection_to_a_closed_port_stays_open_until_it_has_spoken():
    async def run(target):
        up, down = ChannelInMemory(), ChannelInMemory()
        down.other_end, up.other_end = driver, _ = Tunnels(up), Tunnels(down)
        port = await driver.listen(target)
        connections = [await asyncio.open_connection("127.0.0.1", port) for _ in range(2)]
        for reader, writer in reversed(connections):
            assert not reader.at_eof()
            writer.write(b"hello")
            assert await reader.read() == b""
            writer.close()
        driver.close()

    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        asyncio.run(run(not_listening.getsockname()))
