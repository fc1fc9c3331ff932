"""The daemon: the only privileged part of gpufence. main.py puts its parts together."""
