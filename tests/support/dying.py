"""A file store whose process dies at a chosen write, and a search of a store's bytes."""

from contextlib import suppress

from outlast.journal import FileStore
from tests.support.agents import Crash


class DyingStore(FileStore):
    """Each append and each post has two boundaries, before and after. From boundary `at` on, nothing is written."""

    def __init__(self, folder, at):
        super().__init__(folder)
        self._left = at

    @property
    def died(self):
        return self._left < 0

    def boundary(self):
        self._left -= 1
        if self.died:
            raise Crash

    async def write(self, function, *arguments):
        self.boundary()
        result = await function(*arguments)
        self.boundary()
        return result

    async def post(self, *arguments):
        return await self.write(super().post, *arguments)

    async def acquire(self, *arguments):
        writer = await super().acquire(*arguments)

        async def open(*arguments):
            log = await writer.open(*arguments)
            return _Except(log, append=lambda lines: self.write(log.append, lines))

        return _Except(writer, open=open)


class _Except:
    def __init__(self, inner, **replaced):
        self.__dict__.update(replaced, _inner=inner)

    def __getattr__(self, name):
        return getattr(self._inner, name)


def stored(folder):
    found = b""
    for path in sorted(folder.rglob("*")):
        with suppress(IsADirectoryError, FileNotFoundError):  # An inbox goes once it has been read.
            found += path.read_bytes()
    return found
