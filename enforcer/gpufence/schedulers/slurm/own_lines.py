"""Tells gpufence's lines in slurm.conf from the site's."""

import os
import re

from gpufence_hooks.slurm import HOOKS
from gpufence_hooks.slurm.conf import CHAIN_MARK, COPY_MARK

HEADING = "# gpufence: keep these lines after your own, and in place of any earlier ones of ours."
ORDER = "# gpufence: Slurm runs every Prolog and Epilog in order, so ours are best above yours."
# Names the keys whose values were taken from lines of the site's. When such a line goes, so does
# what was taken from it.
TAKEN_MARK = "#gpufence-taken-from-yours"

_MARKS = (HEADING, ORDER, CHAIN_MARK, COPY_MARK, TAKEN_MARK)
_OUR_COMMENT = re.compile(
    r"# (The hook reads the next line|Slurm runs every \w+ in order|\w+: the hook is already among)"
)
_SETTING = re.compile(r"(\w+)\s*=\s*(\S*)")


def split(text: str) -> tuple[str, str]:
    """The site's lines, and ours. Our hooks' lines are ours wherever they have been moved."""
    theirs: list[str] = []
    ours: list[str] = []
    is_in_block = False
    for line in text.splitlines(keepends=True):
        bare = line.strip()
        setting = _SETTING.fullmatch(bare)
        key, value = setting.groups() if setting else ("", "")
        is_in_block = is_in_block or bare == HEADING
        is_ours = (
            bare.startswith(_MARKS)
            or bool(_OUR_COMMENT.match(bare))
            or os.path.basename(value) == HOOKS.get(key)
            or (is_in_block and key in ("PrologFlags", "HealthCheckInterval"))
        )
        (ours if is_ours else theirs).append(line)
        is_in_block = is_in_block and key != "HealthCheckInterval"
    return "".join(theirs), "".join(ours)


def taken_keys(ours: str) -> set[str]:
    return {key for line in re.findall(f"{TAKEN_MARK}(.*)", ours) for key in line.split()}
