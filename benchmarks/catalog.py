"""The jobs that are compared with other engines."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    operation: str
    tables: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.operation if len(self.tables) > 1 else f"{self.operation}-{self.tables[0]}"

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
    )
}
