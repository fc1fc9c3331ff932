"""What the wrappers and the cron job ask. Replies are plain text, so they need no JSON parser."""

from dataclasses import dataclass

from ...errors import ProtocolError
from ...protocol import Reply, Request
from .docker import DRIVERS


class _PlainRequest(Request):
    def encode_refusal(self, reason: str) -> bytes:
        return f"refused {reason}\n".encode()


@dataclass(frozen=True)
class FenceJob(_PlainRequest):
    """From the wrapper. It has no fields, because nothing that a job says is believed."""

    op = "fence-htcondor-job"

    def encode_reply(self, reply: Reply) -> bytes:
        variables = reply["variables"]
        return f"fenced {' '.join(variables.values())}\n".encode() if variables else b"pass\n"


@dataclass(frozen=True)
class WatchAd(_PlainRequest):
    """From the startd's cron job. The reply never ends: it is the node's ad at each change."""

    op = "watch-htcondor-ad"


@dataclass(frozen=True)
class FenceContainer(_PlainRequest):
    """From the Docker wrapper, which has asked the engine for its cgroup driver."""

    op = "fence-htcondor-container"
    driver: str  # empty if the engine did not say
    client: str = ""  # the site's DOCKER as the wrapper has read it, only ever compared

    def __post_init__(self) -> None:
        if self.driver not in (*DRIVERS, ""):
            raise ProtocolError(f"malformed request: the driver must be {' or '.join(DRIVERS)}")

    def encode_reply(self, reply: Reply) -> bytes:
        return f"options {' '.join(reply['options'])}\n".encode()
