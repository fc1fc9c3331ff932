"""A guest that boots with systemd, and whose real root has stand-in GPUs."""

import subprocess

from gpufence.sim import filesystems, hardware, machines

from .guest import Guest
from .node import furnish

_AGENT_UNIT = """
[Unit]
DefaultDependencies=no
After=systemd-remount-fs.service
Before=sysinit.target
[Service]
Type=notify
NotifyAccess=all
TimeoutStartSec=infinity
KillMode=process
ExecStart=/boot/serial
"""
_FILES = {
    "/etc/systemd/system/test-agent.service": _AGENT_UNIT,
    "/etc/systemd/system/sysinit.target.d/agent.conf": "[Unit]\nWants=test-agent.service\n",
    "/etc/hostname": "lab\n",
}
_stand_ins = []  # in the guest


class BootedGuest(Guest):
    def __init__(self, files, image="systemd"):
        Guest.__init__(self, image, emulated=True, files=_FILES | files)

    def delegate(self, _cgroup):
        """systemd does that, and holds the rest of the boot back until the GPUs are there."""
        self.call(_add_gpus)
        self.until(lambda: self.unit("multi-user.target", "ActiveState") == "active", "the boot")

    def reboot(self):
        self.sh("sed -i '/^tar /d' /init")  # or the files that it began with would be back
        self.start("systemd-run", "--on-active=1", "--timer-property=AccuracySec=1", "reboot")
        self.await_boot()

    def unit(self, name, field):
        return self.output("systemctl", "show", "--value", f"--property={field}", name).strip()


def _add_gpus():
    filesystems.cover_adapters()
    _stand_ins.extend(hardware.install(machines.plain(4)))
    furnish()
    subprocess.run(["systemd-notify", "--ready"], check=True)
