"""Arrow IPC, as a file and as a stream."""

import functools

from spill.formats.format import BinaryFormat
from spill.formats.ipc.layout import CONTINUATION, FILE_MAGIC
from spill.formats.ipc.reader import IpcFile
from spill.formats.ipc.writer import IpcFileEncoder, IpcStreamEncoder

IPC_FILE = BinaryFormat(
    name="arrow",
    extensions=(".arrow", ".feather", ".ipc"),
    magic=FILE_MAGIC,
    open=functools.partial(IpcFile, is_stream=False),
    encoder=IpcFileEncoder,
)
IPC_STREAM = BinaryFormat(
    name="arrow-stream",
    extensions=(".arrows",),
    magic=CONTINUATION,
    open=functools.partial(IpcFile, is_stream=True),
    encoder=IpcStreamEncoder,
)
