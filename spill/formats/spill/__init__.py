"""The `.spill` file, which stores nested columns as lazy rows."""

from spill.blocks.container import MAGIC
from spill.formats.format import BinaryFormat
from spill.formats.spill.reader import SpillTableFile
from spill.formats.spill.writer import SpillEncoder

SPILL = BinaryFormat(
    name="spill", extensions=(".spill",), magic=MAGIC, open=SpillTableFile, encoder=SpillEncoder
)
