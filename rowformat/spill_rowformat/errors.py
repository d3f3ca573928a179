"""What can go wrong with types and bytes."""


class UnsupportedTypeError(TypeError):
    """A column's type cannot be used in the way asked for."""


class CorruptDataError(ValueError):
    """Bytes are damaged, or were written with another schema."""


class SizeLimitError(ValueError):
    """Data is well formed, but too large for a limit of the format or of the caller."""
