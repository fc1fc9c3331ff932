"""Jobs choose some of the text that goes into terminals, logs and a drain's reason."""


def printable(text: str) -> str:
    """Escapes whatever is not printable, so that text is one line and harmless."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
