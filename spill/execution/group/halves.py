"""An aggregate that is begun in many tasks, and finished in another. Its state is one column."""

import pyarrow as pa

from spill.execution.group.reduction import Accumulator, Groups, Reduced
from spill_kernels.raw import POOL
from spill_rowformat.parts import assemble


class _Half(Accumulator):
    def __init__(self, whole: Accumulator, inputs: list[int]) -> None:
        super().__init__(inputs, whole.tree.schema.types)
        self.whole, self.shrinks, self.copies = whole, whole.shrinks, whole.copies

    def reduce(self, groups: Groups) -> Reduced:
        return self.whole.reduce(groups)

    def sorted_items(self, states: pa.RecordBatch) -> int:
        return self.whole.sorted_items(states)


class Partial(_Half):
    def __init__(self, whole: Accumulator) -> None:
        super().__init__(whole, whole.inputs)
        parts = {str(place): each for place, each in enumerate(whole.tree.schema.types)}
        self.result_types = [pa.struct(parts)]

    def initial(self, inputs: pa.RecordBatch) -> list[pa.Array]:
        return self.whole.initial(inputs)

    def finish(self, states: list[pa.Array]) -> list[pa.Array]:
        return [assemble(self.result_types[0], len(states[0]), [None], states)]


class Final(_Half):
    def __init__(self, whole: Accumulator, column: int) -> None:
        super().__init__(whole, [column])
        self.result_types = whole.result_types

    def initial(self, inputs: pa.RecordBatch) -> list[pa.Array]:
        """Copies, as an accumulator takes a list to begin at its first item."""
        return [pa.concat_arrays([part], POOL) for part in inputs.column(0).flatten()]

    def finish(self, states: list[pa.Array]) -> list[pa.Array]:
        return self.whole.finish(states)
