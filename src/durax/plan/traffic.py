"""What a step sends along each axis of the mesh, and what that does to its time."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh

from durax.plan.collectives import read_collectives
from durax.plan.hardware import Hardware

LINKS = {"ici": "within a slice or node", "dcn": "between slices or nodes"}
# Along these axes the next product needs what is exchanged, so no other work hides it.
_WAITED_FOR = {"tensor", "expert"}


class Exchange(NamedTuple):
    kind: str
    axes: tuple[str, ...]
    bytes: float  # the larger side on one device, over the whole step
    per_slice: int  # how many of a group's members share a slice
    slices: int  # how many slices a group spans


@dataclasses.dataclass(frozen=True)
class Traffic:
    """What one device sends in a step."""

    axes: tuple[str, ...]
    link: str  # a key of LINKS
    bytes: int
    seconds: float | None  # at the link's full rate


def compiled_exchanges(
    program: str, mesh: Mesh, hardware: Hardware, sync_period: int
) -> Iterator[Exchange]:
    """`sync_period` is DiLoCo's, which spreads a sync's bytes over that many steps."""
    slice_of = np.array(hardware.slices_of(mesh.devices.flat))
    for collective in read_collectives(program, mesh.size):
        groups, size = collective.groups, collective.bytes * collective.times
        places = np.unravel_index(groups, mesh.devices.shape)
        varies = ((place != place[:, :1]).any() for place in places)
        axes = tuple(axis for axis, does in zip(mesh.axis_names, varies, strict=True) if does)
        if collective.is_conditional and "diloco" in axes:
            size /= sync_period
        slices = max(len(set(group)) for group in slice_of[groups])
        yield Exchange(collective.kind, axes, size, max(1, groups.shape[1] // slices), slices)


def total_traffic(exchanges: Iterable[Exchange], rates: Mapping[str, float]) -> list[Traffic]:
    """The sums by axes and link, the largest first. `rates` are bytes a second, where known."""
    sums: dict[tuple[tuple[str, ...], str], float] = collections.defaultdict(float)
    for exchange in exchanges:
        for link, share in _shares_sent(exchange).items():
            sums[exchange.axes, link] += share * exchange.bytes
    traffic = [
        Traffic(axes, link, round(size), size / rates[link] if link in rates else None)
        for (axes, link), size in sums.items()
        if axes and size
    ]
    return sorted(traffic, key=lambda each: (-(each.seconds or 0), -each.bytes))


def _shares_sent(exchange: Exchange) -> dict[str, float]:
    """How much of an exchange's bytes a device sends on each link, by the best algorithm."""
    per_slice, slices = exchange.per_slice, exchange.slices
    members = per_slice * slices
    if exchange.kind == "collective-permute":
        return {"dcn" if slices > 1 else "ici": 1}
    if exchange.kind == "all-to-all":
        return {"ici": (per_slice - 1) / members, "dcn": (slices - 1) / slices}
    # A slice's members each take a part across the network, and share the parts among themselves.
    passes = 2 if exchange.kind == "all-reduce" else 1
    return {"ici": passes * (per_slice - 1) / per_slice, "dcn": passes * (slices - 1) / members}


def step_seconds(compute_seconds: float, traffic: Sequence[Traffic]) -> float:
    """Other traffic overlaps with the products, unless a link takes longer than they do."""
    waits = sum(each.seconds or 0 for each in traffic if set(each.axes) <= _WAITED_FOR)
    return max(compute_seconds + waits, *(_busy_seconds(traffic, link) for link in LINKS))


def link_warnings(compute_seconds: float, traffic: Sequence[Traffic]) -> Iterator[str]:
    for link, where in LINKS.items():
        if (seconds := _busy_seconds(traffic, link)) > compute_seconds:
            worst = next(each for each in traffic if each.link == link)
            yield (
                f"The links {where} bound the step: they take {seconds:.3g} s, and the products "
                f"{compute_seconds:.3g} s. Most of it is along {' and '.join(worst.axes)}."
            )


def _busy_seconds(traffic: Sequence[Traffic], link: str) -> float:
    return sum(each.seconds or 0 for each in traffic if each.link == link)
