"""Where the programs that schedulers execute are installed."""

import sysconfig
from importlib import metadata
from pathlib import Path

HTCONDOR_WRAPPER = "gpufence-htcondor-wrapper"
CRON_OPTION = "--startd-cron"
SITE_WRAPPER_VARIABLE = "GPUFENCE_SITE_WRAPPER"


def installed_path(name: str) -> Path | None:
    """Hooks lie beside the gpufence command, so that their paths outlive a Python upgrade."""
    recorded = [
        Path(str(file.locate()))
        for distribution in metadata.distributions(name="gpufence")
        for file in distribution.files or ()
        if file.name == name
    ]
    candidates = (*recorded, Path(sysconfig.get_path("scripts"), name))
    return next((path.resolve() for path in candidates if path.is_file()), None)
