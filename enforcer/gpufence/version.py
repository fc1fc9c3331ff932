"""The version of this code. The packages take theirs from here."""

VERSION = "0.1.0"
