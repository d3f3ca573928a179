"""What a query needs of its inputs: which columns, which of those it only carries, and which rows.

Columns are followed up the plan from each scan, and filters down to it.
"""

import collections
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from spill.spark.conditions import Condition
from spill.spark.steps import Step

MEETS_ANOTHER = "united with a column that is not packed"


@dataclass(eq=False)
class Column:
    """One of a scan's, under all its names."""

    ids: set[int]
    reader: str | None = None
    """How the query first reads it, if it does."""
    positions: list[int] = field(default_factory=list)
    """Where it is in the result."""
    united: set["Column"] = field(default_factory=set)
    """It and those that a union puts in one column with it. They must have one type."""
    why_eager: str | None = None

    def __post_init__(self) -> None:
        self.united.add(self)

    @property
    def is_carried(self) -> bool:
        return any(each.positions for each in self.united)

    @property
    def is_needed(self) -> bool:
        return any(each.positions or each.reader for each in self.united)

    @property
    def is_packed(self) -> bool:
        return not any(each.why_eager for each in self.united)

    def is_among(self, ids: Collection[int]) -> bool:
        return any(own in ids for each in self.united for own in each.ids)


def follow_columns(root: Step, scans: Iterable[Step]) -> dict[Step, list[Column]]:
    columns = {scan: [Column({own}) for own in scan.output] for scan in scans}

    def given_by(step: Step) -> dict[int, Column]:
        if step in columns:
            return dict(zip(step.output, columns[step], strict=True))
        sources: dict[int, list[Column]] = collections.defaultdict(list)
        for below, origins in zip(map(given_by, step.inputs), step.origins, strict=True):
            for own in step.reads & below.keys():
                below[own].reader = below[own].reader or step.how_it_reads
            for own, origin in origins.items():
                sources[own] += [below[origin]] if origin in below else []
        for own, united in sources.items():
            _unite(united, own, is_whole=not step.is_union or len(united) == len(step.inputs))
        return {own: united[0] for own, united in sources.items() if united}

    result = given_by(root)
    for position, own in enumerate(root.output):
        if own in result:
            result[own].positions.append(position)
    return columns


def _unite(columns: Sequence[Column], own: int, is_whole: bool) -> None:
    """The first then stands for all, so that its being read keeps them all as they are."""
    everyone = {each for column in columns for each in column.united}
    for column in everyone:
        column.united = everyone
        column.reader = column.reader or (None if is_whole else MEETS_ANOTHER)
    for column in columns:
        column.ids.add(own)


def conditions_at(
    step: Step, later: Sequence[Condition] = ()
) -> Iterator[tuple[Step, Sequence[Condition]]]:
    """For each leaf, conditions without which its rows cannot reach the result."""
    if not step.inputs:
        yield step, later
    for index, (below, origins) in enumerate(zip(step.inputs, step.origins, strict=True)):
        moved = [
            each._replace(column=origins[each.column])
            for each in later
            if each.column in origins and index in step.filtered_inputs
        ]
        yield from conditions_at(below, [*step.conditions, *moved])
