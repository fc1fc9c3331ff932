"""What warm.py's server does once, for all of its forks."""

import gc
import importlib

from gpufence_bpf.btf import Btf

for _name in """
    gpufence.cli gpufence.cli.views.checks gpufence.cli.views.log gpufence.cli.views.status
    gpufence.daemon.main gpufence.disarm gpufence.doctor gpufence.metrics gpufence.runner
    gpufence.schedulers.htcondor.admin gpufence.schedulers.htcondor.hooks
    gpufence.schedulers.slurm.admin gpufence.schedulers.slurm.hooks
    gpufence.sim.node gpufence.trail.journal gpufence.trail.times gpufence.verify.node
    psutil pyroute2.netlink.uevent pytest support.event_loop support.node support.warm
""".split():  # noqa: SIM905
    importlib.import_module(_name)

_kernel_types = Btf.of_kernel()
for _name in ("task_struct", "cred", "vm_area_struct"):
    _kernel_types.offsets(_name)
Btf.of_kernel = lambda: _kernel_types

gc.freeze()  # or each fork would copy every page when it collects
