"""The version of the code that this process has loaded."""

from importlib import metadata

UNKNOWN = "unknown"

# Read on import, because an upgrade replaces the metadata under a running daemon.
try:
    VERSION = metadata.version("gpufence")
except metadata.PackageNotFoundError:  # the files were copied, and not installed
    VERSION = UNKNOWN
