"""The kernel's word that a driver, a PCI device or a DRM node has come or gone."""

import asyncio
import errno
import logging
import threading
from collections.abc import Callable

_SUBSYSTEMS = ("pci", "drm", "module", "drivers", "kfd")
_KERNEL_GROUP = 1  # udev's own come later, if there is a udev

log = logging.getLogger(__name__)


def watch(on_change: Callable[[str | None], None]) -> None:
    """An event only prompts a fresh look, so a lost or a forged one misleads nobody.

    It gives the address of a PCI device that is bound or unbound.
    """
    loop = asyncio.get_running_loop()

    def listen() -> None:
        try:
            _listen(lambda address: loop.call_soon_threadsafe(on_change, address))
        except Exception as error:
            if not loop.is_closed():
                log.warning("no uevents (%s): only the timer notices new hardware", error)

    threading.Thread(target=listen, daemon=True).start()


def _listen(notify: Callable[[str | None], object]) -> None:
    # Here, because the import takes longer than arming the guard does.
    from pyroute2.netlink.uevent import UeventSocket

    with UeventSocket() as events:
        super(UeventSocket, events).bind(groups=_KERNEL_GROUP)  # in 0.7 its own takes no group
        notify(None)  # for what happened before the bind
        while True:
            try:
                for event in events.get():
                    if event.get("SUBSYSTEM") in _SUBSYSTEMS:
                        notify(event.get("PCI_SLOT_NAME"))
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                notify(None)
