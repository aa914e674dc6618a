"""Runs the commands of the manual's first page, and checks what the page says of them."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT
from tests.report.pages import Page
from tests.report.story import report


@pytest.mark.long
def test_the_commands_do_what_the_page_says(tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/walkthrough.md").read_text(), re.DOTALL)
    env = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    env |= {"HOME": str(tmp_path), "JAX_NUM_CPU_DEVICES": "1", "XLA_FLAGS": ""}
    printed = {}
    for block in blocks:
        text = subprocess.check_output(["bash", "-ec", block], cwd=tmp_path, env=env, text=True)
        print(text)
        if command := re.search(r"^durax (\w+)", block, re.MULTILINE):
            printed[command[1]] = text

    assert float(re.search(r"code +90.0% +(\S+)", printed["tokenizer"])[1]) > 1.5
    assert "shares these words with" in printed["inspect"]
    assert "base_emb_dim=" in printed["plan"] and "`code` repeats" in printed["plan"]
    runs = tmp_path / "runs"
    ladder = list(runs.glob("first-flops-*-size-*"))
    assert len(ladder) == 9 and (runs / "first-flops-2e12.html").exists()

    assert Page(runs / "cool").summary["step"] == 1300
    assert "first-flops-2e12 at step 1,000" in (runs / "comparison.html").read_text()

    page = Page(runs / "first-flops-2e12")
    forecast, metrics = page.summary["forecast"], page.summary["metrics"]
    assert f"Held-out loss: {forecast['loss']:.3f}" in printed["ladder"]
    assert "Forecast loss" in page.texts and page.summary["flops"] == pytest.approx(2e12, 0.03)
    assert metrics["eval/avg_loss"] < min(run["last"] for run in report(*ladder)["runs"])
    assert {"learning/code/loss", "learning/manual/loss"} <= metrics.keys()

    scores = [json.loads(line) for line in printed["eval"].splitlines() if line.startswith("{")]
    kept = [save["step"] for save in page.summary["checkpoints"] if save["state"] == "kept"]
    assert [line["step"] for line in scores] == kept and len(kept) > 2
    assert metrics["eval/idioms/accuracy"] == scores[-1]["eval/idioms/accuracy"]
