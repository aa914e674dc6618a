"""A run's status in Prometheus's text format."""

import collections
import re
from collections.abc import Mapping

from durax.callback import Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def exposition(run_name: str, status: Status, event_counts: Mapping[str, int]) -> str:
    families: dict[str, list[str]] = collections.defaultdict(list)

    def add(metric: str, value: float | None, **labels: str) -> None:
        if value is not None:
            family = "durax_" + re.sub(r"[^a-zA-Z0-9_]", "_", metric)
            pairs = (
                f'{key}="{_escaped(text)}"' for key, text in {"run": run_name, **labels}.items()
            )
            number = str(float(value)).replace("nan", "NaN").replace("inf", "Inf")
            families[family].append(f"{family}{{{','.join(pairs)}}} {number}\n")

    add("state", 1, state=status.state)
    for field in ("step", "total_steps", "epoch", "seconds_left"):
        add(field, getattr(status, field))
    if status.checkpoint:
        add("checkpoint_step", status.checkpoint.step)
        add("checkpoint_time_seconds", status.checkpoint.time)
    for name, value in status.metrics.items():
        add(name, value, name=name)  # the label tells apart the names that were spelt alike
    for kind, count in event_counts.items():
        add("events_total", count, type=kind)
    return "".join(
        f"# TYPE {family} {'counter' if family == 'durax_events_total' else 'gauge'}\n"
        + "".join(samples)
        for family, samples in families.items()
    )


def _escaped(text: str) -> str:
    printable = text.encode(errors="replace").decode()  # a file's name may not be UTF-8
    return printable.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
