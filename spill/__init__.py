"""Sort, join, group and shuffle Arrow data larger than memory, under a limit that holds."""

import importlib
from typing import TYPE_CHECKING, Any

from spill.version import __version__ as __version__

if TYPE_CHECKING:
    from spill.api import *  # noqa: F403
else:
    # Imported on first use, since the CLI has to choose an allocator before pyarrow loads.

    def __getattr__(name: str) -> Any:
        if name in ("spark", "torch"):
            return importlib.import_module(f"spill.{name}")
        api = importlib.import_module("spill.api")
        if name != "__all__" and name not in api.__all__:
            raise AttributeError(f"module 'spill' has no attribute {name!r}")
        return getattr(api, name)

    def __dir__() -> list[str]:
        return __getattr__("__all__")
