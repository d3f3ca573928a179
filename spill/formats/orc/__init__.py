"""ORC, through pyarrow. Numbers are those of orc_proto.proto."""

from spill.formats.format import BinaryFormat
from spill.formats.orc.reader import OrcFile
from spill.formats.orc.writer import OrcEncoder

ORC = BinaryFormat(name="orc", extensions=(".orc",), magic=b"ORC", open=OrcFile, encoder=OrcEncoder)
