"""Text for a log or a terminal."""


def printable(text: str) -> str:
    """With control characters escaped, so that nothing is lost."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def one_line(text: str) -> str:
    """With line breaks and control characters as single spaces, to be quoted in a message."""
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


def counted(count: float, noun: str) -> str:
    """Such as "1 vCPU", "0.5 vCPUs" or "1,200 containers"."""
    return f"{count:,.12g} {noun}{'' if count == 1 else 's'}"
