"""The guard: a cgroup v2 device program and its maps. Knows no job or scheduler."""
