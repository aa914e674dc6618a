import argparse
import datetime
import json
import sys
from typing import Any

from durax.checkpoint.folder import CORRUPT, REWOUND, SUPERSEDED
from durax.checkpoint.reading import Inspection, find_folder, list_checkpoints

_SET_ASIDE = {
    CORRUPT: "was set aside as damaged",
    REWOUND: "was set aside by a rewind",
    SUPERSEDED: "was set aside by set_params. A rewind to its step brings it back",
}


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a run folder, local or in a bucket")
    parser.add_argument("--json", action="store_true", help="print a list of objects")
    parser.add_argument("--verify", action="store_true", help="read everything; exit 1 on damage")
    options = parser.parse_args(arguments)
    entries = list_checkpoints(options.run_dir, verify=options.verify)
    if options.json:
        print(json.dumps([_as_object(entry, options.verify) for entry in entries], indent=2))
    elif entries:
        _print_table(entries, options.verify)
    else:
        print(f"{options.run_dir} has no checkpoints.", file=sys.stderr)
    for entry in entries:
        if entry.damage:
            print(f"durax: {entry.info.path} is damaged: {entry.damage}.", file=sys.stderr)
    folder = find_folder(options.run_dir)
    for why, explanation in _SET_ASIDE.items():
        for name in folder.set_aside_names(why):
            print(f"durax: {folder.path(name)} {explanation}.", file=sys.stderr)
    is_damaged = any(entry.damage for entry in entries) if entries else folder.set_aside_names()
    return 1 if options.verify and is_damaged else 0


def _as_object(entry: Inspection, verified: bool) -> dict[str, Any]:
    verdict = {"ok": not entry.damage} if verified else {}
    return vars(entry.info) | verdict | ({"damage": entry.damage} if entry.damage else {})


def _print_table(entries: list[Inspection], verified: bool) -> None:
    from rich.filesize import decimal

    rows = [["STEP", "KEPT AS", "METRIC", "SIZE", "TIME", *["CHECK"] * verified, "PATH"]]
    for info, metric, damage in entries:
        rows.append(
            [
                str(info.step),
                ",".join(info.reasons) or "damaged",
                f"{metric}={info.metrics[metric]:.5g}" if metric in info.metrics else "-",
                decimal(info.bytes) if info.reasons else "-",
                f"{datetime.datetime.fromtimestamp(info.time):%F %T}" if info.reasons else "-",
                *["DAMAGED" if damage else "ok"] * verified,
                info.path,
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
