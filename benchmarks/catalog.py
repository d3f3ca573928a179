"""The jobs that are compared with other engines."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    operation: str
    tables: tuple[str, ...]
    suffix: str = ".parquet"
    """Of its inputs and its output."""

    @property
    def name(self) -> str:
        name = self.operation if len(self.tables) > 1 else f"{self.operation}-{self.tables[0]}"
        return name if self.suffix == ".parquet" else name + self.suffix

    @property
    def has_peers(self) -> bool:
        """The others are compared with other runs of spill, or with the peers' Parquet jobs."""
        return self.suffix == ".parquet" and self.operation != "copy"

    @property
    def has_wide_rows(self) -> bool:
        return "flat" not in self.tables


JOBS = {
    job.name: job
    for job in (
        Job("sort", ("embeddings",)),
        Job("sort", ("nested",)),
        Job("sort", ("flat",)),
        Job("pipeline", ("nested", "embeddings")),
        Job("shuffle", ("embeddings",)),
        Job("shuffle", ("nested",)),
        Job("distinct", ("embeddings",)),
        Job("distinct", ("nested",)),
        Job("group", ("flat",)),
        Job("copy", ("embeddings",)),
        Job("pipeline", ("nested", "embeddings"), ".arrow"),
        Job("sort", ("nested",), ".spill"),
    )
}
