"""Files from the server to one node, by digest. Each goes once, in pieces, and is checked where it arrives."""

import asyncio
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from weakref import WeakValueDictionary

from roundhouse.core.errors import ModelError
from roundhouse.store.files import blobs
from roundhouse.store.home import Home
from roundhouse.workers.channel import PIECE
from roundhouse.workers.cluster.member import Member

_FILES_AT_ONCE = 4


class FileTransfer:
    def __init__(self, member: Member, home: Home) -> None:
        self._member, self._home = member, home
        self.held = Counter[str]()  # what reservations need, whether or not the store has it
        self._sending = WeakValueDictionary[str, asyncio.Lock]()
        self._sweeping = asyncio.Lock()

    async def provide(self, files: Mapping[str, Path], report: Callable[[int, int], None]) -> None:
        member = self._member
        async with self._sweeping:
            missing = await member.ask(member.agent.missing.remote(list(files)))
        total, sent, rest = sum(files[digest].stat().st_size for digest in missing), defaultdict(int), iter(missing)

        async def carry() -> None:
            for digest in rest:

                def advance(size: int, digest: str = digest) -> None:
                    sent[digest] = size
                    report(sum(sent.values()), total)

                turn = self._sending.setdefault(digest, asyncio.Lock())
                async with turn:
                    if await member.ask(
                        member.agent.missing.remote([digest])
                    ):  # another reservation may have been first
                        await self._send(digest, files[digest], advance)

        carriers = [asyncio.create_task(carry()) for _ in missing[:_FILES_AT_ONCE]]
        try:
            await asyncio.gather(*carriers)
        finally:
            for each in carriers:
                each.cancel()

    async def _send(self, digest: str, path: Path, advance: Callable[[int], None]) -> None:
        member, agent, transfer = self._member, self._member.agent, secrets.token_hex(8)

        def submit(offset: int) -> object:
            with path.open("rb") as file:
                file.seek(offset)
                return agent.write.remote(transfer, offset, file.read(PIECE))

        try:
            size, under_way = (await asyncio.to_thread(path.stat)).st_size, None
            for offset in range(0, max(1, size), PIECE):  # one piece is read while the last is on its way
                following = await asyncio.to_thread(submit, offset)
                if under_way:
                    await member.ask(under_way)
                    advance(offset)
                under_way = following
            await member.ask(under_way)
            sha256 = await asyncio.to_thread(blobs.sha256_of, self._home, digest)
            if not await member.ask(agent.finish.remote(transfer, digest, sha256)):
                raise ModelError(f"The file {digest[:12]} is damaged: it does not match its digest. Pull it again.")
            advance(size)
        except BaseException:
            agent.discard.remote(transfer)
            raise

    async def sweep(self) -> None:
        member = self._member
        if member.node.alive and not member.shares_disk:
            async with self._sweeping:
                there = await member.ask(member.agent.listing.remote())
                gone = [each for each in there if not (self.held[each] or blobs.path_of(self._home, each).exists())]
                await member.ask(member.agent.remove.remote(gone))
