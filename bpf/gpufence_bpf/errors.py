class BpfError(Exception):
    """The kernel refused, or lacks, something that the guard or the scan needs."""

    def __init__(self, message: str, errno: int = 0) -> None:
        super().__init__(message)
        self.errno = errno
