"""Output that appears whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from spill.errors import OutputError, OutputExistsError
from spill.writers.direct import DirectWriter
from spill_memory import DiskSpaceError, filesystem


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


class OutputFile(Protocol):
    size: int

    def append(self, buffers: Sequence[object]) -> None: ...

    def publish(self, overwrite: bool) -> None: ...

    def abandon(self) -> None: ...


class StagedFile:
    """A file with no name until it is published, so that even a killed process leaves nothing."""

    def __init__(self, path: Path, shown_as: Path | None = None) -> None:
        self.path, self._shown_as = path, shown_as or path
        self.size = 0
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

    def publish(self, overwrite: bool) -> None:
        assert self._descriptor is not None
        files = filesystem.current
        with writing(self._shown_as):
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
