"""Memory for each chip in the pod recipes, by the real compiler. It needs no accelerator.

python benchmarks/plan.py tpu|gpu     (with that extra installed)
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

RECIPES = Path(__file__).resolve().parents[1] / "end_to_end"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hardware", choices=("tpu", "gpu"))
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_args()

    print("| Recipe | State, GB | Temporary, GB | Capacity, GB | Fits | Estimated step, s |")
    print("|---|---|---|---|---|---|")
    all_fit = True
    for recipe in sorted((RECIPES / options.hardware).glob("*.yml")):
        command = [sys.executable, "-m", "durax", "plan", "--json", str(recipe), *options.overrides]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if not done.stdout:
            return done.returncode
        plan = json.loads(done.stdout)
        sizes = (plan[f"{part}_bytes"] for part in ("argument", "temp", "capacity"))
        cells = " | ".join("?" if size is None else f"{size / 1e9:.2f}" for size in sizes)
        verdict = "yes" if plan["fits"] else "no"
        print(f"| `{recipe.stem}` | {cells} | {verdict} | {plan['step_seconds']:.1f} |", flush=True)
        all_fit &= plan["fits"]
    return 0 if all_fit else 1


if __name__ == "__main__":
    sys.exit(main())
