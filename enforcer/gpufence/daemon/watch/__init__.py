"""Follows the GPUs, the users, cgroups and processes. It reports news, and changes no lease."""
