"""What pyproject.toml cannot say: the compiled parts, and the hooks that are not Python."""

import os
import shlex
import shutil
import subprocess
from glob import glob
from pathlib import Path

from setuptools import Command, Extension, setup

# Each program's own sources and options. All of them also get hooks/common.
PROGRAMS = {
    "gpufence-htcondor-wrapper": sorted(glob("hooks/htcondor/*.c")),
    "gpufence-htcondor-docker": [
        *sorted(glob("hooks/htcondor/docker/*.c")),
        "hooks/htcondor/ask.c",
    ],
    **{
        f"gpufence-slurm-{hook}": [f'-DHOOK="{hook}"', *sorted(glob("hooks/slurm/*.c"))]
        for hook in ("prolog", "epilog")
    },
}
COMMON = sorted(glob("hooks/common/*.c"))
C_SOURCES = sorted(glob("hooks/**/*.c", recursive=True))
TASK_PROLOG = Path("hooks/slurm/gpufence-slurm-taskprolog")


class BuildHooks(Command):
    """Takes the place of build_scripts, so that the hooks are installed beside `gpufence`."""

    def initialize_options(self) -> None:
        self.build_dir = ""
        self.executable = None  # bdist_wheel sets it

    def finalize_options(self) -> None:
        self.build_dir = self.build_dir or self.get_finalized_command("build").build_scripts

    def get_source_files(self) -> list[str]:
        return C_SOURCES

    def run(self) -> None:
        Path(self.build_dir).mkdir(parents=True, exist_ok=True)
        compiler = shlex.split(os.environ.get("CC", "cc"))
        flags = " ".join(os.environ.get(name, "") for name in ("CPPFLAGS", "CFLAGS", "LDFLAGS"))
        command = [*compiler, "-std=c11", "-O2", *shlex.split(flags), "-static", "-s"]
        for name, own in PROGRAMS.items():
            subprocess.run([*command, "-o", Path(self.build_dir, name), *own, *COMMON], check=True)
        Path(shutil.copy(TASK_PROLOG, self.build_dir)).chmod(0o755)


setup(
    cffi_modules=["bpf/build_shim.py:ffi", "enforcer/build_linux.py:ffi"],
    # No Python module: `gpufence sim` offers it as libnvidia-ml.so.1.
    ext_modules=[Extension("gpufence.sim._nvml", ["enforcer/nvml.c"], py_limited_api=True)],
    scripts=C_SOURCES,
    cmdclass={"build_scripts": BuildHooks},
)
