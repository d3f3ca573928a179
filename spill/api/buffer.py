"""A list of batches that spills, for other people's operators."""

import weakref
from collections.abc import Iterator
from typing import Self

import pyarrow as pa

from spill.batches.sizing import cut
from spill.errors import check_choice
from spill.runtime.options import SPILL_CODECS
from spill.runtime.policy import buffer_batch_bytes
from spill.runtime.runs import RunFormat
from spill.runtime.spool import Spool
from spill_memory import MemoryManager, Size
from spill_memory.account import Account
from spill_rowformat.parts import batches_of, same_schema
from spill_rowformat.plain import PlainSchema


class SpillBuffer:
    """Rows in the order appended: in memory while they fit, and on disk after.

    It can be read any number of times, and by any thread, even while it is appended to. Batches
    that it gives out are yours; large ones come back in parts.
    """

    def __init__(
        self,
        schema: pa.Schema,
        *,
        memory: Size | MemoryManager | None = None,
        name: str = "buffer",
        spill_codec: str = "auto",
    ) -> None:
        check_choice("spill_codec", spill_codec, SPILL_CODECS)
        self._converters = PlainSchema(schema)
        manager = memory if isinstance(memory, MemoryManager) else MemoryManager(memory)
        self._batch_bytes = buffer_batch_bytes(manager.limit_bytes)
        account = Account(manager, name, will_end=False)
        # The manager reaches the spool but not this object, so dropping it frees everything.
        rows = account.request(name, 2 * self._batch_bytes, lambda _: spool.spill())
        self._reading = account.request(f"{name} reading", 4 * self._batch_bytes + 32_000)

        def obtain(nbytes: int) -> bool:
            rows.grow(nbytes)
            return True

        run_format = RunFormat(self._converters.plain, account.create_file, spill_codec)
        self._spool = spool = Spool(run_format, rows, obtain)
        account.admit()
        self._close = weakref.finalize(self, _close, spool, account)

    @property
    def schema(self) -> pa.Schema:
        return self._converters.original

    @property
    def num_rows(self) -> int:
        return self._spool.rows

    def append(self, data: pa.RecordBatch | pa.Table) -> None:
        """Copies the rows, so that they keep nothing of yours alive.

        If the disk fills, the first of them may have been added: `num_rows` tells how many.
        """
        batches = batches_of(data)
        if not same_schema(data.schema, self.schema):
            raise TypeError(
                f"the buffer holds {self.schema.types}, not {data.schema.types}, or has other names"
            )
        for batch in batches:
            for part in cut(batch, self._converters, self._batch_bytes):
                if part.num_rows:
                    self._spool.add(self._converters.to_plain(part))

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        for number in range(len(self._spool)):
            self._reading.grow(nbytes := self._spool.reading_bytes(number))
            try:
                batch = self._spool.get(number)
            finally:
                self._reading.shrink(nbytes)
            yield from self._converters.from_plain_in_parts(batch)

    def close(self) -> None:
        """Free the memory and the disk. Batches already given out stay valid."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _close(spool: Spool, account: Account) -> None:
    spool.close()
    account.close()
