"""Output that appears whole or not at all."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from spill.errors import OutputError, OutputExistsError
from spill.io.direct import DirectWriter
from spill_memory import DiskSpaceError, filesystem

_WRITE_BACK_BYTES = 8 << 20


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Gives errors the name of the output."""
    try:
        yield
    except (OutputError, DiskSpaceError):
        raise
    except FileExistsError:
        raise already_exists(path) from None
    except OSError as error:
        if filesystem.is_full(error):
            raise DiskSpaceError(f"there is no space left for the output {str(path)!r}") from error
        raise OutputError(f"cannot write {str(path)!r}: {error.strerror or error}") from error


def already_exists(path: Path) -> OutputExistsError:
    return OutputExistsError(
        f"the output {str(path)!r} already exists: replace it with --overwrite (overwrite=True)"
    )


def hidden_sibling(path: Path) -> Path:
    return path.with_name(f".{path.name[:40]}.spill-{secrets.token_hex(8)}")


def is_staging(name: str) -> bool:
    return bool(re.fullmatch(r"\..*\.spill-[0-9a-f]{16}", name, re.DOTALL))


def sync(path: Path) -> None:
    """A file's bytes, or a folder's names."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # One may be let write to a folder, yet not read it.
        return
    try:
        filesystem.current.sync(descriptor)
    finally:
        os.close(descriptor)


class OutputFile(Protocol):
    size: int

    def append(self, buffers: Sequence[object]) -> None: ...

    def publish(self, overwrite: bool) -> None: ...

    def abandon(self) -> None: ...


class StagedFile:
    """A file with no name until it is published, so that even a killed process leaves nothing."""

    def __init__(self, path: Path, shown_as: Path | None = None, *, syncs: bool = False) -> None:
        """With `shown_as`, it is one of several that are synced and published together later."""
        self.path, self._shown_as, self._syncs = path, shown_as or path, syncs
        self.size = self._written_back_bytes = 0
        self._temporary: Path | None = None
        with writing(self._shown_as):
            descriptor = filesystem.current.create_unnamed(path.parent, 0o666)
            if descriptor is None:
                self._temporary = hidden_sibling(path)
                descriptor = filesystem.current.create(self._temporary, 0o666)
        self._descriptor: int | None = descriptor
        self._writer = DirectWriter(descriptor)

    def append(self, buffers: Sequence[object]) -> None:
        if self._descriptor is None:
            raise ValueError("the output has been closed")
        views = filesystem.as_bytes(buffers)
        with writing(self._shown_as):
            self._writer.write(views, self.size)
        self.size += sum(map(len, views))
        if self._syncs and self.size >= self._written_back_bytes + _WRITE_BACK_BYTES:
            self._start_write_back()

    def publish(self, overwrite: bool) -> None:
        assert self._descriptor is not None
        is_output = self.path == self._shown_as
        with writing(self._shown_as):
            if self._syncs and is_output:
                filesystem.current.sync(self._descriptor)
            elif self._syncs:
                self._start_write_back()
            self._give_name(overwrite)
            if self._syncs and is_output:
                sync(self.path.parent)

    def _start_write_back(self) -> None:
        """The disk then works beside the job, and little is left to wait for at its end."""
        assert self._descriptor is not None
        start, self._written_back_bytes = self._written_back_bytes, self.size
        filesystem.current.start_sync(self._descriptor, start, self.size - start)

    def _give_name(self, overwrite: bool) -> None:
        assert self._descriptor is not None
        files = filesystem.current
        if self._temporary is None and not overwrite:
            files.give_name(self._descriptor, self.path)
            self.abandon()
            return
        if self._temporary is None:
            self._temporary = hidden_sibling(self.path)
            files.give_name(self._descriptor, self._temporary)
        descriptor, self._descriptor = self._descriptor, None
        files.close(descriptor)  # Network file systems report failed writes only here.
        if not overwrite and os.path.lexists(self.path):
            raise FileExistsError
        files.rename(self._temporary, self.path)
        self._temporary = None

    def abandon(self) -> None:
        """Drop whatever has not been published."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                filesystem.current.close(descriptor)
        if self._temporary is not None:
            self._temporary.unlink(missing_ok=True)
