"""Measures `durax tokenizer` and `durax inspect` on a corpus, and on one ten times as large.

python benchmarks/corpus.py [--megabytes 100]

A fifth of the documents are planted copies, and half of the held-out ones share 13 words with one.
"""

import argparse
import json
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

WORDS_A_DOCUMENT, HELD_OUT, SAMPLE_MEGABYTES = 30, 1000, 10

# The kernel's ru_maxrss would start from this process's size, which the child inherits.
RUN_AND_PRINT_COST = """
import sys, time
from durax.cli.main import run_command
assert run_command(sys.argv[1:]) == 0
peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(int(peak) / 1024, time.process_time())
"""


def write_corpus(folder: Path, megabytes: float) -> int:
    """Words of Python's library in a random order. Returns how many documents are copies."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = np.array(re.findall("[a-z]{3,12}", "".join(m.read_text("utf-8") for m in modules)))

    def document(number: int) -> list[str]:
        return words[
            np.random.default_rng(number).integers(len(words), size=WORDS_A_DOCUMENT)
        ].tolist()

    random, distinct, copies = np.random.default_rng(0), 0, 0
    with open(folder / "train.jsonl", "w") as file:
        while file.tell() < megabytes * 1e6:
            is_copy = bool(distinct and random.random() < 0.2)
            number = random.integers(distinct) if is_copy else distinct
            file.write(json.dumps({"text": " ".join(document(number))}) + "\n")
            distinct, copies = distinct + (not is_copy), copies + is_copy
    with open(folder / "held_out.jsonl", "w") as file:
        for number in range(HELD_OUT):
            # The digits keep the next word from matching by chance.
            shared = document(random.integers(distinct))[5 : 17 + number % 2]
            text = " ".join([*document(distinct + number), "0", *shared, "0"])
            file.write(json.dumps({"text": text.title()}) + "\n")
    return copies


def run(*arguments: str) -> tuple[str, float, float]:
    """The command's output, its peak memory in MB and its CPU seconds, start-up included."""
    command = [sys.executable, "-c", RUN_AND_PRINT_COST, *arguments]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    shown, _, cost = output.strip().rpartition("\n")
    peak, seconds = map(float, cost.split())
    return shown, peak, seconds


def measure(megabytes: float) -> dict[str, tuple[float, float]]:
    with tempfile.TemporaryDirectory() as folder:
        copies = write_corpus(Path(folder), megabytes)
        settings = [f"dataset_path={folder}", f"base_output_directory={folder}/runs"]
        settings += ["train_files=train.jsonl", "eval_files=held_out.jsonl", "vocab_size=8192"]
        settings += [f"tokenizer_path={folder}/tokenizer"]
        options = ["--sample-mb", str(SAMPLE_MEGABYTES), "--out", f"{folder}/tokenizer"]
        results = {
            "tokenizer": run("tokenizer", *settings, *options),
            "prepare": run("prepare", *settings),
            "inspect": run("inspect", *settings, "--json"),
        }
    found = json.loads(results["inspect"][0])
    [source], [held_out] = found["sources"], found["held_out"]
    print(
        f"{megabytes:g} MB, {source['documents']:,} documents: found {source['duplicates']:,} of "
        f"{copies:,} copies, and {held_out['in_training']} of {HELD_OUT // 2} overlaps"
    )
    assert (source["duplicates"], held_out["in_training"]) == (copies, HELD_OUT // 2)
    return {name: (peak, seconds) for name, (_, peak, seconds) in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=100, help="the larger corpus's size")
    megabytes = parser.parse_args().megabytes
    small, large = measure(megabytes / 10), measure(megabytes)
    for name, (peak, seconds) in large.items():
        print(
            f"{name}: {peak:.0f} MB at the peak, {peak / small[name][0]:.2f} of a tenth's; "
            f"{seconds / small[name][1]:.1f} times its CPU time, and "
            f"{seconds / large['prepare'][1]:.2f} of prepare's"
        )


if __name__ == "__main__":
    main()
