"""How a job divides its budget. Every fraction is here, and `docs/memory.md` tells the whole.

    | slack | tasks: those that run, and their results | stores: rows that can be spilled |

Operators state what they need in bytes or in batches, and ask this module for any size to aim at.
"""

from collections.abc import Callable

from spill.runtime.heap import has_arenas

# Pages of Arrow's code that a job touches for the first time, thread stacks and Python's objects.
LIBRARY_BYTES = 24_000_000
# How far the peak while loading kernels may lie above the size just after.
START_UP_SLACK_BYTES = 3_000_000

# Freed memory stays resident until the allocator returns it.
_SLACK_SHARE, _MAX_SLACK_BYTES = 0.1, 256_000_000
# Arrow's own allocators keep this much for each thread that computes on more than small batches,
# and only that thread can give it back. All but the first two must fit in the slack's share.
_ARENA_BYTES, _SMALL_BATCH_BYTES, _UNCOUNTED_ARENAS = 5_000_000, 64_000, 2
# The slack of a tiny budget may be less than a row, so this much may go on `LIBRARY_BYTES`.
_LEAST_LOAN_BYTES = 500_000
# A job that arrives while others hold most of a budget waits for this much, rather than crawling.
_LEAST_JOB_SHARE = 1 / 3

# Below this range a batch's fixed costs rule, and above it a batch leaves the processor's cache.
BATCH_BYTES_RANGE = 16_000, 4_000_000
# A budget is cut into this many batches, and this many more for each operator that holds rows.
_BATCHES, _BATCHES_PER_HOLDER = 64, 32
# Each column of a batch costs as much to set up as this many bytes, so wide batches may grow.
_BATCH_COLUMN_BYTES, _WIDE_BATCH_GROWTH = 2000, 1.8
# Of those, what one task of each step needs to run at all. It is granted before the job starts.
_LEAST_TASK_BATCHES, _LEAST_TASK_BATCHES_PER_HOLDER = 12, 6
_LEAST_STORE_BATCHES = 4
# A store writes a batch of slabs at a time, from picks that it has sorted, and may compress them.
_SPILLING_BATCHES = 3

# While stores fill, what tasks take makes runs shorter. A second thread is worth much shorter ones.
_FILLING_SHARE, _TWO_TASKS_SHARE = 0.4, 0.75
# Up to these, tasks and a store may each have others spill, so that nobody is starved.
_FAIR_TASK_SHARE, _FAIR_STORE_SHARE = 1 / 4, 1 / 8
# A join's table in memory must leave this much to tasks, and a fair share to the next store.
_BESIDE_A_TABLE_SHARE = 0.3
# A side's size is a guess before it is read, and its table adds keys and slots.
_TABLE_GUESS_MARGIN = 2
# A table that is built a piece at a time shares its task's room with the piece being gathered.
_TABLE_PIECE_SHARE = 1 / 2

# A part of the output is in memory as it was read, as it is encoded, and as it waits its turn.
_COPIES_OF_A_PART = 4.0
_PART_BATCHES_RANGE = 1, 24
_TASK_BATCHES_RANGE = 8, 64
_HANDFUL_BATCHES, _FEEDING_BATCHES = 2, 15
# A row larger than a batch travels alone, and this many copies of it may exist at once.
_COPIES_OF_A_LARGE_ROW = 3
# They take the place of this many of the task's batches.
_IDLE_BATCHES = 5

# A bucket's rows of one batch should be a few pages, and a spilled bucket should fit in one task.
_BUCKET_STRETCH_BYTES, _BUCKETS_RANGE = 8192, (16, 512)
# A range of keys reads one slab too many from each run, and each slab has an entry in an index.
_OVERLAP_SHARE, _INDEX_SHARE, _INDEX_ENTRY_BYTES = 1 / 8, 0.05, 64
_RUN_BYTES = 2500  # Of index, however short the run.
# The small batches of a tiny budget make a long index, so this much may go on `LIBRARY_BYTES`.
_UNCOUNTED_INDEX_BYTES, _UNCOUNTED_GROUP_BYTES = 6_000_000, 1_000_000
# Twice the budget holds twice the entries, each of twice the rows, less that allowance's part.
_INDEX_EXPONENT = 0.6
_LEAST_SLAB_BYTES, _RUNS_TO_COME, _MAX_OVERLAP_SHARE = 16_000, 16, 1 / 4

# Parquet's readers hold a page of each column. With less than this, they read in several passes.
_PAGES_SHARES, _USEFUL_PAGES_BYTES = (0.28, 0.45), 24_000_000

# A column above either is left in its file if it can be: memory has first to be faulted in.
_LEFT_SHARE, _ALWAYS_LEFT_BYTES = 1 / 3, 256_000_000

# Of what is added to a limit, tasks that are sized to it take at most this much.
_GROWING_TASKS_SHARE = 0.55
# A later step may need a little more for the same rows, and a process's size varies.
_ADVICE_MARGIN, _LEAST_ADVICE_MARGIN_BYTES = 1.15, 800_000


def job_share(limit_bytes: int, obtainable_bytes: int) -> float:
    return max(obtainable_bytes / max(limit_bytes, 1), _LEAST_JOB_SHARE)


def with_margin(budget_bytes: int) -> int:
    """What to advise, given what would just have done for the step that was refused."""
    return max(int(_ADVICE_MARGIN * budget_bytes), budget_bytes + _LEAST_ADVICE_MARGIN_BYTES)


def buffer_batch_bytes(limit_bytes: int) -> int:
    """For a `SpillBuffer`, which may be one of many on its budget."""
    return _within(limit_bytes // 256, *BATCH_BYTES_RANGE)


def fits_unpacked(decoded_bytes: int, limit_bytes: int) -> bool:
    """Whether rows of this size would stay in memory, with their keys and room for the tasks."""
    return decoded_bytes < (1 - _FILLING_SHARE) * limit_bytes * 2 / 3


def is_worth_leaving(column_bytes: int, limit_bytes: int) -> bool:
    """Whether a column is too large to be held more cheaply than it is fetched from its file."""
    return column_bytes >= min(_LEFT_SHARE * limit_bytes, _ALWAYS_LEFT_BYTES)


class Policy:
    def __init__(
        self, share: Callable[[], int], threads: int, holders: int, scans: int, columns: int
    ) -> None:
        """`share` tells the bytes that the job may plan with. They follow the limit."""
        self._share, self.threads, self._holders, self._scans = share, threads, holders, scans
        self._batches = _BATCHES + _BATCHES_PER_HOLDER * holders
        self._columns = columns
        self.batch_bytes = batch_bytes = self._batch_bytes_of(share())
        if has_arenas() and batch_bytes > _SMALL_BATCH_BYTES:
            arenas = _UNCOUNTED_ARENAS + int(_SLACK_SHARE * share()) // _ARENA_BYTES
            self.threads = min(threads, arenas)
        self.slack_bytes = min(int(_SLACK_SHARE * share()), _MAX_SLACK_BYTES)
        self._task_batches = _LEAST_TASK_BATCHES + _LEAST_TASK_BATCHES_PER_HOLDER * holders
        self.least_task_bytes = self._task_batches * batch_bytes
        self.least_store_bytes = _LEAST_STORE_BATCHES * batch_bytes
        self.spilling_bytes = _SPILLING_BATCHES * batch_bytes * bool(holders)
        self._scratch_bytes = self._column_bytes = self.footer_bytes = 0
        self.dictionary_bytes: Callable[[], int] = lambda: 0
        """What a task of the output takes for ordered dictionaries, as far as is known."""
        self.index_bytes = _RUNS_TO_COME * _RUN_BYTES * holders
        self._counted_index_bytes = int(2 * _INDEX_SHARE * share())
        self.idle_bytes = _IDLE_BATCHES * batch_bytes
        """Of a task's memory, while it has a large row in place of its batches."""
        self.buckets = _within(batch_bytes // _BUCKET_STRETCH_BYTES, *_BUCKETS_RANGE)

    def _batch_bytes_of(self, share_bytes: int) -> int:
        most_bytes = int(_WIDE_BATCH_GROWTH * share_bytes / self._batches)
        wanted_bytes = _within(
            _BATCH_COLUMN_BYTES * self._columns, share_bytes // self._batches, most_bytes
        )
        return _within(wanted_bytes, *BATCH_BYTES_RANGE)

    @property
    def share_bytes(self) -> int:
        return self._share()

    @property
    def fair_task_bytes(self) -> int:
        return int(_FAIR_TASK_SHARE * self._share())

    @property
    def fair_store_bytes(self) -> int:
        return int(_FAIR_STORE_SHARE * self._share())

    @property
    def table_bytes(self) -> int:
        """The most that a join keeps in memory while it probes."""
        others = _FAIR_STORE_SHARE * (self._holders > 1)
        return int((1 - _SLACK_SHARE - _BESIDE_A_TABLE_SHARE - others) * self._share())

    def beside_hardest_bytes(self, next_hardest_bytes: int) -> int:
        """Beyond the minimum, what a task that feeds the hardest one, or is fed by it, may hold."""
        usual_bytes = min(self._task_batches // 2, _FEEDING_BATCHES) * self.batch_bytes
        # With nothing to hold rows between them, a read and a write are under way at once.
        return usual_bytes if self._holders else max(usual_bytes, next_hardest_bytes)

    def constant_bytes(self, hardest_bytes: int) -> int:
        """What tasks hold at any limit: with no store between them, the hardest always runs."""
        return 0 if self._holders else max(hardest_bytes - self.least_task_bytes, 0)

    def loan_bytes(self, waiting_bytes: int) -> int:
        """What may be borrowed from the slack, so that threads do not cause a refusal.

        One thread would not hold the `waiting_bytes` of other tasks that are short of memory, and
        use little of it meanwhile; nor the rows of the next task, nor the index of shorter runs.
        """
        if self.threads == 1:
            return 0
        return max(min(waiting_bytes + self.handful_bytes(), self.slack_bytes), _LEAST_LOAN_BYTES)

    def surely_fits_a_table(self, expected_bytes: int) -> bool:
        return _TABLE_GUESS_MARGIN * expected_bytes < self.table_bytes

    def most_callers(self, each_bytes: int) -> int:
        """Of a user's function that takes this much on each thread, and cannot spill it."""
        return 1 + self.fair_task_bytes // max(each_bytes, 1)

    def table_piece_bytes(self, task_bytes: int) -> int:
        """For rows of one key, too many for one task."""
        return int(_TABLE_PIECE_SHARE * task_bytes)

    @property
    def pages_bytes(self) -> int:
        """For one reader."""
        usual_bytes, most_bytes = (int(each * self._share()) for each in _PAGES_SHARES)
        return _within(_USEFUL_PAGES_BYTES, usual_bytes, most_bytes) // max(self._scans, 1)

    def filling_bytes(self, one_task_bytes: int) -> int:
        """The most that tasks take while they fill a store."""
        usual, most = (int(each * self._share()) for each in (_FILLING_SHARE, _TWO_TASKS_SHARE))
        return max(usual, 2 * one_task_bytes) if 2 * one_task_bytes <= most else usual

    def expect_output(
        self, scratch_bytes: int, column_bytes: int, dictionary_bytes: Callable[[], int]
    ) -> None:
        """What it takes to encode a part of any size, and how much of that is for its columns."""
        self._scratch_bytes, self._column_bytes = scratch_bytes, column_bytes
        self.dictionary_bytes = dictionary_bytes

    def part_bytes(self, room_bytes: int) -> int:
        """How much of the output one task should make, for every thread to have one."""
        least_bytes, most_bytes = (n * self.batch_bytes for n in _PART_BATCHES_RANGE)
        fixed_bytes = self._scratch_bytes + self.dictionary_bytes()
        shared_bytes, alone_bytes = (
            int((room_bytes / threads - fixed_bytes) / _COPIES_OF_A_PART)
            for threads in (self.threads, 1)
        )
        if self.footer_bytes > self.slack_bytes:  # It grows with each part, and cannot be spilled.
            shared_bytes = alone_bytes
        # A part that is smaller than its columns' overhead costs more than another thread gains.
        worthwhile_bytes = min(self._column_bytes, alone_bytes)
        return max(_within(shared_bytes, least_bytes, most_bytes), worthwhile_bytes)

    def handful_bytes(self) -> int:
        """For a task of rows that have passed through the driver."""
        return _HANDFUL_BATCHES * self.batch_bytes

    def overlap_bytes(self, task_bytes: int) -> int:
        """What a range may read in vain. Beyond this, merging some runs first costs less."""
        return int(_MAX_OVERLAP_SHARE * task_bytes)

    def joining_bytes(self, overlap_bytes: int) -> int:
        """Of a range of runs that are joined as their store fills: what it reads in vain."""
        return _within(overlap_bytes, self.batch_bytes, self.least_store_bytes)

    def task_bytes(self, room_bytes: int) -> int:
        """What a task may take to hold a whole bucket. A larger one is divided again."""
        fitting_bytes = room_bytes // min(self.threads, 2)
        return _within(fitting_bytes, *(n * self.batch_bytes for n in _TASK_BATCHES_RANGE))

    def row_room_bytes(self, row_bytes: int) -> int:
        """What a task needs for a row, beyond its batches."""
        return max(_COPIES_OF_A_LARGE_ROW * row_bytes - self.idle_bytes, 0)

    def is_huge(self, row_bytes: int) -> bool:
        """Whether a few such rows at once would leave no room for the rest of the job."""
        return self.row_room_bytes(row_bytes) > self.fair_store_bytes

    def held_row_room_bytes(self, row_bytes: int) -> int:
        """The same, where one of the copies is counted already."""
        copies = _COPIES_OF_A_LARGE_ROW
        return self.row_room_bytes(row_bytes) * (copies - 1) // copies

    @property
    def most_runs(self) -> int:
        return max(int(_INDEX_SHARE * self._share()) // _RUN_BYTES, _RUNS_TO_COME)

    def counted_index_bytes(self, index_bytes: int) -> int:
        """Of a store's index. Only one that has far outgrown its share is not all counted."""
        allowed_bytes = _UNCOUNTED_INDEX_BYTES // max(self._holders, 1)
        return index_bytes - _within(index_bytes - self._counted_index_bytes, 0, allowed_bytes)

    def counted_group_bytes(self, index_bytes: int) -> int:
        """The same for the pages of a row group that is put together from many pieces."""
        return index_bytes - _within(index_bytes - self.batch_bytes, 0, _UNCOUNTED_GROUP_BYTES)

    def missing_for_index(self, growth: float) -> int:
        """For an index that fills the budget to cover `growth` times as many rows."""
        share_bytes = max(self._share(), self._batches * BATCH_BYTES_RANGE[0])
        return int(share_bytes * max(growth, 1) ** _INDEX_EXPONENT) - self._share()

    def slab_bytes(self, runs: int, spilled_bytes: int) -> int:
        """Of a sorted run. They shrink as runs multiply, until the index would be too large."""
        overlap_bytes = _OVERLAP_SHARE * self.part_bytes(self._share())
        for_index = spilled_bytes * _INDEX_ENTRY_BYTES / max(_INDEX_SHARE * self._share(), 1)
        wanted_bytes = max(overlap_bytes / (runs + _RUNS_TO_COME), _LEAST_SLAB_BYTES)
        return int(min(max(min(wanted_bytes, self.batch_bytes / 4), for_index), self.batch_bytes))

    def limit_that_adds(self, missing_bytes: int, stores: int, tasks_bytes: int = 0) -> int:
        """How much more a budget must be for this much more to be free.

        Minimums grow with it, and so do the `tasks_bytes` of tasks that were sized to this one.
        """
        store_batches = _LEAST_STORE_BATCHES * stores + _SPILLING_BATCHES
        tasks_share = min(tasks_bytes / max(self._share(), 1), _GROWING_TASKS_SHARE)
        added_bytes = 0
        for _ in range(16):
            batch_bytes = self._batch_bytes_of(self._share() + added_bytes)
            growth_bytes = max(batch_bytes - self.batch_bytes, 0)
            grown_bytes = store_batches * growth_bytes + max(
                self._task_batches * growth_bytes,
                min(tasks_share * added_bytes, _TASK_BATCHES_RANGE[1] * growth_bytes),
            )
            added_bytes = int((missing_bytes + grown_bytes) / (1 - _SLACK_SHARE))
        return added_bytes


def _within(value: int, least: int, most: int) -> int:
    return min(max(value, least), most)
