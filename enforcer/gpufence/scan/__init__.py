"""Finds who has a GPU open or mapped. It goes by device numbers: a file can have any name."""
