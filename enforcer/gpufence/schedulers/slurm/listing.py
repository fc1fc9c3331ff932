"""Has slurmd print its list of devices, in a way that leaves the node as it was."""

import os
import secrets
import tempfile
from pathlib import Path

from gpufence_hooks.slurm.conf import Conf
from gpufence_hooks.slurm.slurmd import Slurmd, Version

from . import gres

_CAN_LEAVE_CGROUPS_ALONE = (24, 5)
_LISTING_SECONDS = 120  # NVML's detection wakes every GPU


def list_devices(slurmd: Slurmd, node: str, conf: Conf, version: Version) -> gres.DeviceList:
    """Runs `slurmd -G`. That goes through half of slurmd's start, so it gets scratch files."""
    with tempfile.TemporaryDirectory(prefix="gpufence-slurm-") as name:
        scratch, original = Path(name), conf.files[0]
        # It would rewrite a file in its spool directory, and add to the running slurmd's log.
        aside = f"\n\nSlurmdSpoolDir={scratch}\nSlurmdLogFile={scratch}/log\n"
        replaced = {original.name: original.read_bytes() + aside.encode()}
        if version >= _CAN_LEAVE_CGROUPS_ALONE:
            # It would enable controllers in our cgroup, and reset that cgroup's limits.
            replaced["cgroup.conf"] = b"CgroupPlugin=disabled\n"
        mirror = _mirror(original.parent.resolve(), scratch / "mirror", replaced)
        slurm = slurmd.slurm._replace(conf=mirror / original.name)
        output = slurm.run(
            "slurmd",
            *("-G", "-D", "-N", node, *slurmd.dynamic),  # without -D, 24.11.0 to .2 detach
            variables=_own_authentication(conf, scratch),
            seconds=_LISTING_SECONDS,
            answers_on_stderr=True,
        )
    return gres.parse(output)


def _own_authentication(conf: Conf, scratch: Path) -> dict[str, str]:
    """Under auth/slurm it would take over the socket through which every client authenticates.

    It also insists on a key, which a configless node keeps elsewhere. It sends no message, so a
    throwaway key will do.
    """
    if conf.last("AuthType").removeprefix("auth/") != "slurm":
        return {"SLURM_CONFIG_FETCH": "1"}
    key = scratch / "key"
    key.touch(mode=0o600)
    key.write_bytes(secrets.token_bytes(128))
    no_file = scratch / "no-jwks"
    return {"SLURM_CONFIG_FETCH": "1", "SLURM_SACK_KEY": str(key), "SLURM_SACK_JWKS": str(no_file)}


def _mirror(directory: Path, top: Path, replaced: dict[str, bytes]) -> Path:
    """A copy of a directory, made of links but for the replaced files.

    The way down from the root is mirrored too, so that relative includes work as they did.
    """
    for level in (*reversed(directory.parents), directory):
        mirror = Path(f"{top}{level}")
        mirror.mkdir()
        real = replaced.keys() if level == directory else {directory.parts[len(level.parts)]}
        for name in set(os.listdir(level)) - real:
            (mirror / name).symlink_to(level / name)
    for name, content in replaced.items():
        (mirror / name).write_bytes(content)
    return mirror
