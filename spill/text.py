"""Text from files and users, made safe to show."""


def printable(text: str) -> str:
    """Control characters become escapes, so that a name cannot drive the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
