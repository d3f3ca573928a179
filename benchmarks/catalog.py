"""The jobs that are compared with other engines."""

from dataclasses import dataclass

TPC_H = "lineitem", "orders"
_FROM_RAW_FILES = "convert", "corpus", "recommender"
_ROOMY_BYTES = 8_000_000_000


@dataclass(frozen=True)
class Job:
    operation: str
    tables: tuple[str, ...]
    suffix: str = ".parquet"
    """Of its inputs and its output."""
    limit_bytes: int | None = None
    """If it is not the run's."""
    is_cold: bool = False
    """Whether its input starts out of the page cache."""

    @property
    def name(self) -> str:
        is_alone = self.operation == "pipeline" or self.is_raw
        name = self.operation if is_alone else f"{self.operation}-{self.tables[0]}"
        name += f"@{self.limit_bytes // 10**9}GB" if self.limit_bytes else ""
        name += "-cold" * self.is_cold
        return name if self.suffix == ".parquet" else name + self.suffix

    @property
    def is_raw(self) -> bool:
        """Whether it is one of `raw_jobs`, whose peers are DuckDB and Polars."""
        return self.operation in _FROM_RAW_FILES

    @property
    def has_peers(self) -> bool:
        """The others are compared with other runs of spill, or with the peers' Parquet jobs."""
        return self.suffix == ".parquet" and self.operation != "copy" and not self.is_cold

    @property
    def has_wide_rows(self) -> bool:
        return self.tables[0] not in ("flat", "records", *TPC_H)

    @property
    def sort_keys(self) -> list[str]:
        return ["l_shipdate", "l_partkey"] if self.tables[0] in TPC_H else ["key"]

    @property
    def compression(self) -> str:
        """Of its output, if that is Parquet."""
        return "zstd" if self.tables[0] == "text" else "snappy"


JOBS = {
    job.name: job
    for job in (
        Job("sort", ("embeddings",)),
        Job("sort", ("nested",)),
        Job("sort", ("flat",)),
        Job("sort", ("text",)),
        Job("sort", ("vectors",)),
        Job("sort", ("lineitem",)),
        Job("join", TPC_H),
        Job("sort", ("embeddings",), limit_bytes=_ROOMY_BYTES),
        Job("sort", ("flat",), limit_bytes=_ROOMY_BYTES),
        Job("pipeline", ("nested", "embeddings")),
        Job("shuffle", ("embeddings",)),
        Job("shuffle", ("nested",)),
        Job("distinct", ("embeddings",)),
        Job("distinct", ("nested",)),
        Job("group", ("flat",)),
        Job("convert", ("records",)),
        Job("corpus", ("pages", "vocabulary")),
        Job("recommender", ("events", "labels", "features")),
        Job("copy", ("embeddings",)),
        Job("sort", ("embeddings",), is_cold=True),
        Job("pipeline", ("nested", "embeddings"), ".arrow"),
        Job("sort", ("nested",), ".spill"),
    )
}
