"""Which rows of a file may be wanted, going by its statistics alone."""

import functools

import numpy as np
from numpy.typing import NDArray

from spill.batches.row_sets import Rows, clipped_to
from spill.expressions.pruning import Bounds
from spill.formats.reading import DataFile
from spill.io.files import reading
from spill.sources.request import Request


class Hopes:
    def __init__(self, file: DataFile, request: Request) -> None:
        self._file, self._request, self._bounds_at = file, request, functools.cache(file.bounds)
        self._ranges_heeded = 0
        self._is_hopeful = np.ones(count := len(file.group_starts) - 1, np.bool_)
        with reading(file.file):
            for predicate in request.conditions:
                self._is_hopeful &= predicate.may_match(self._bounds_at, count)

    def by_now(self) -> NDArray[np.bool_]:
        """For each group. A join may have learnt more since."""
        for wanted in self._request.useful_ranges[self._ranges_heeded :]:
            with reading(self._file.file):
                if bounds := self._bounds_at(wanted.column):
                    self._is_hopeful &= bounds.may_overlap(wanted.least, wanted.greatest)
            self._ranges_heeded += 1
        return self._is_hopeful

    def among(self, groups: range, stretches: list[Rows]) -> list[Rows]:
        """Those of these rows of a group that lie in hopeful pages."""
        if len(groups) > 1 or not (self._request.is_late and self._request.conditions):
            return stretches
        with reading(self._file.file):
            return list(clipped_to(stretches, self._hopeful_pages(groups[0])))

    def _hopeful_pages(self, group: int) -> list[range]:
        """Each column has pages of its own, so the group is cut wherever any of them is."""
        conditions, row_count = self._request.conditions, self._file.group_rows(group)
        columns = {column for predicate in conditions for column in predicate.columns}
        known = {c: found for c in columns if (found := self._file.page_bounds(group, c))}
        if not known:
            return [range(row_count)]
        cuts = np.unique(np.concatenate([first_rows for first_rows, _ in known.values()]))

        def bounds_at(column: int) -> Bounds | None:
            if column not in known:
                whole = self._bounds_at(column)
                return whole and whole.take(np.full(len(cuts), group))
            first_rows, bounds = known[column]
            return bounds.take(first_rows.searchsorted(cuts, "right") - 1)

        is_hopeful = np.all([each.may_match(bounds_at, len(cuts)) for each in conditions], axis=0)
        changes = np.flatnonzero(np.diff(is_hopeful, prepend=False, append=False))
        return [
            range(*pair) for pair in np.append(cuts, row_count)[changes].reshape(-1, 2).tolist()
        ]
