"""The node as `doctor` finds it."""

import asyncio
import contextlib
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from gpufence_hooks import modes

from . import client, config, paths, protocol, store
from .errors import ConfigError, GpufenceError, NodeError
from .findings import Finding
from .gpu import Gpu
from .node import inventory
from .node.cgroups import Hierarchy
from .node.nvml import NvmlWorker, Survey

UNIFIED = "systemd.unified_cgroup_hierarchy=1   # on the kernel's command line; then reboot"

_USUAL_MOUNT = Path("/sys/fs/cgroup")


class Site:
    """What doctor's checks share. The schedulers' checks fill in where jobs run."""

    def __init__(self) -> None:
        self.is_root = os.geteuid() == 0
        self.seen: dict[str, str] = {}  # a line for each topic
        self.schedulers: list[str] = []
        self.has_hooks = False
        self.can_use_bpf = False
        self.job_homes: dict[str, str] = {}  # cgroups that users' code runs in or below, and why
        self.job_users: dict[str, str] = {}  # accounts that jobs run as, and which setting says so

        self.status: protocol.Reply | None = None
        self.silence = ""
        try:
            self.status = client.ask(protocol.Status(), client.CHECK_SECONDS)
        except GpufenceError as error:
            self.silence = str(error)
        self.config_file = Path((self.status or {}).get("config_file", paths.CONFIG))
        self.config, self.config_fault = config.Config(), ""
        try:
            self.config = config.load(self.config_file)
        except ConfigError as error:
            self.config = store.load_settings(self.config_file) or self.config
            self.config_fault = str(error)
        self.hierarchy: Hierarchy | None = None
        with contextlib.suppress(NodeError):
            self.hierarchy = Hierarchy.find()

    @property
    def mode(self) -> str:
        if self.status and not store.is_disarmed():
            return str(self.status["mode"])
        return modes.current()

    @cached_property
    def gpus(self) -> list[Gpu]:
        return inventory.read_gpus(self.config.amd_gpus, self.survey)

    @cached_property
    def survey(self) -> Survey:
        """NVML wakes the GPUs, so it is asked only if one of them has no UUID, and may be dead."""
        return asyncio.run(NvmlWorker().survey()) if self.nameless_gpus else Survey()

    @cached_property
    def nameless_gpus(self) -> list[Gpu]:
        gpus = inventory.read_gpus(self.config.amd_gpus)
        return [gpu for gpu in gpus if not (gpu.uuid or gpu.amd or gpu.mig or gpu.problem)]

    def setting(self, key: str, value: object) -> str:
        """Words a fix that changes one of gpufence's own settings."""
        return f"{config.as_line(key, value)}   # in {self.config_file}; then: gpufence reload"

    def hybrid_cgroups(self, scheduler: str) -> Iterator[Finding]:
        if self.hierarchy and self.hierarchy.root != _USUAL_MOUNT:
            cause = f"{_USUAL_MOUNT} holds cgroup v1"
            message = f"{cause}, so {scheduler} gives jobs no cgroup v2 to lease"
            yield Finding("hybrid-cgroups", message, UNIFIED)
