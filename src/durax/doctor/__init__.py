"""Checks a machine or a whole job before a run is paid for. Every process makes every check."""

from typing import NamedTuple

from durax.parallel import hosts


class Check(NamedTuple):
    """An outcome, which is the same in every process."""

    name: str
    ok: bool
    detail: str


def agreed(name: str, fault: str | None, detail: str) -> Check:
    """Passes with `detail`, unless some process has a fault."""
    faults = hosts.gather("doctor", fault)
    ranks = [rank for rank, each in enumerate(faults) if each]
    if not ranks:
        return Check(name, True, detail)
    where = f" (in process {', '.join(map(str, ranks))})" if len(faults) > 1 else ""
    return Check(name, False, faults[ranks[0]] + where)
