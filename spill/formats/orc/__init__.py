"""ORC, through pyarrow. Numbers are those of orc_proto.proto."""

from spill.formats.format import Format
from spill.formats.orc.reader import OrcFile
from spill.formats.orc.writer import OrcEncoder

ORC = Format(name="orc", extensions=(".orc",), magic=b"ORC", open=OrcFile, encoder=OrcEncoder)
