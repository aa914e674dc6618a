"""Does a ladder forecast the held-out loss of a run with ten times its largest budget?

    python benchmarks/ladder.py train_files=... eval_files=... [key=value ...]

Trains a ladder of byte models on 10 MB of text or more, prints the forecast, and only then trains
the forecast run. It exits 1 if the forecast is more than 3% off. It takes about 30 minutes of one
core, and goes on where it stopped if it is run again.
"""

import json
import subprocess
import sys

BUDGETS, TARGET = "1e11,3e11,1e12,3e12", "3e13"
SETTINGS = "run_name=ladder", "enable_tensorboard=false", "log_period=1000"
MOST_ERROR = 0.03


def durax(*arguments: str) -> str:
    command = [sys.executable, "-m", "durax", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def main(overrides: list[str]) -> int:
    budgets = "--flops", BUDGETS, "--target", TARGET
    ladder = json.loads(durax("ladder", *SETTINGS, *overrides, *budgets, "--json"))
    forecast = ladder["forecast"]
    print("Forecast:", json.dumps(forecast), *ladder["notes"], sep="\n", flush=True)

    durax("train", forecast["config"])
    report = json.loads(durax("report", forecast["config"].removesuffix(".yml"), "--json"))
    loss = report["metrics"]["eval/avg_loss"]
    error = forecast["loss"] / loss - 1
    place = "inside" if forecast["low"] <= loss <= forecast["high"] else "outside"
    print(f"Outcome: {loss:.4f} after {report['flops']:.3g} FLOPs, {place} the interval.")
    print(f"The forecast was off by {error:+.1%}.")
    return int(abs(error) > MOST_ERROR)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
