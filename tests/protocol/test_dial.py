"""What a job makes of each thing that it may find at one of the driver's addresses."""

import asyncio
import contextlib
import socket

import pytest

from drmaapool.cluster.tls import security_arguments
from drmaapool.jobs.folder import Folder
from drmaapool.jobs.spec import Contact

pytestmark = pytest.mark.compat


class Scene:
    """Servers on loopback, each of which returns its address."""

    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self._ours = self._keys("ours")

    def _keys(self, name):
        from distributed import Security

        return Security(**security_arguments(True, Folder(str(self._folder), name)))

    async def driver(self, keys=None):
        from distributed.comm import listen

        async def keep(comm):
            self._stack.callback(comm.abort)

        arguments = (keys or self._ours).get_listen_args("scheduler")
        listener = await listen("tls://127.0.0.1:0", keep, **arguments)
        self._stack.callback(listener.stop)
        return listener.contact_address

    async def stranger(self):
        return await self.driver(self._keys("theirs"))

    async def nothing(self):
        return self._address(self._socket())

    async def silence(self):
        (server := self._socket()).listen()
        return self._address(server)

    async def hang_up(self, words=b""):
        async def answer(reader, writer):
            await reader.read(4096)
            writer.write(words)
            writer.close()

        server = await asyncio.start_server(answer, "127.0.0.1", 0)
        self._stack.callback(server.close)
        return self._address(server.sockets[0])

    async def web_server(self):
        return await self.hang_up(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    async def dial(self, *addresses, hostname=None):
        from drmaapool.protocol.dial import dial

        contact = Contact(list(addresses), hostname or socket.gethostname(), {})
        address, comm = await dial(contact, "node7", **self._ours.get_connection_args("worker"))
        comm.abort()
        return address

    def _socket(self):
        bound = self._stack.enter_context(socket.socket())
        bound.bind(("127.0.0.1", 0))
        return bound

    def _address(self, bound):
        return f"tls://127.0.0.1:{bound.getsockname()[1]}"


@pytest.fixture
def play(tmp_path, monkeypatch):
    monkeypatch.setattr("drmaapool.protocol.dial._NO_ANSWER_SECONDS", 0.1)

    async def run(story):
        with contextlib.ExitStack() as stack:
            await story(Scene(tmp_path, stack))

    return lambda story: asyncio.run(run(story))


@pytest.mark.parametrize("other", ["nothing", "stranger", "silence", "hang_up", "web_server"])
def test_the_driver_is_found_behind(play, other):
    async def story(scene):
        wrong, right = await getattr(scene, other)(), await scene.driver()
        assert await scene.dial(wrong, right) == right

    play(story)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ("nothing", "Connection refused"),
        ("stranger", "something else answers there, with another certificate"),
        ("hang_up", "something took the call and hung up"),
        ("web_server", "something else answers there"),
    ],
)
def test_the_error_says_what_was_found(play, other, words):
    from drmaapool.protocol.dial import DriverUnreachable

    async def story(scene):
        address = await getattr(scene, other)()
        with pytest.raises(DriverUnreachable, match=f"from node7 .*\n  {address}: {words}"):
            await scene.dial(address)

    play(story)


def test_silence_is_waited_for_aloud_and_not_for_ever(play, monkeypatch, capsys):
    from drmaapool.protocol.dial import DriverUnreachable

    monkeypatch.setattr("drmaapool.protocol.dial._SILENT_DRIVER_SECONDS", 1)

    async def story(scene):
        with pytest.raises(DriverUnreachable):
            await scene.dial(await scene.silence())

    play(story)
    assert "took the call but is silent" in capsys.readouterr().out


def test_another_hosts_loopback_is_explained(play):
    from drmaapool.protocol.dial import DriverUnreachable

    async def story(scene):
        with pytest.raises(DriverUnreachable, match="listens on loopback only"):
            await scene.dial(await scene.nothing(), hostname="another-host")

    play(story)


def test_a_job_that_starts_as_the_driver_closes_says_so(tmp_path):
    from drmaapool.protocol.dial import DriverUnreachable, read_contact

    with pytest.raises(DriverUnreachable, match="The driver has closed"):
        asyncio.run(read_contact(str(tmp_path / "removed")))
