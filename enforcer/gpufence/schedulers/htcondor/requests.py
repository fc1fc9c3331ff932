"""What the wrapper and the cron job ask. Replies are plain text, so they need no JSON parser."""

from dataclasses import dataclass

from ...protocol import Reply, Request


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
