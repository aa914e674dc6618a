import logging
import os
import pty
import re
import types

import pytest

import durax
from durax.logging.progress import Progress
from tests.helpers import start_durax, tiny_arguments


def test_progress_logs_each_period_the_last_step_and_where_the_run_is(caplog):
    caplog.set_level(logging.INFO, "durax")
    progress, trainer = Progress(log_period=2), types.SimpleNamespace(run_dir="/runs/a")
    metrics = {"learning/loss": 1.5, "eval/avg_loss": 2.0}
    progress.on_fit_start(trainer, durax.Status("compiling", 0, 9))
    for step in range(1, 6):
        progress.on_step_end(trainer, durax.Status("training", step, 9, 0, metrics, 61.2))
    progress.on_fit_end(
        trainer, durax.Status("stopped", 5, 9, 0, metrics, 9, None, "stop_requested")
    )
    assert caplog.messages == [
        "step 2/9  loss 1.5000  0:01:01 left",
        "step 4/9  loss 1.5000  0:01:01 left",
        "step 5/9  loss 1.5000",
        "Stopped on request at step 5. The run is in /runs/a",
    ]


@pytest.mark.parametrize("log_period", [2, 10, 40])
def test_the_speed_is_true_when_every_other_step_is_read_late(caplog, log_period):
    caplog.set_level(logging.INFO, "durax")
    progress = Progress(log_period)
    for step in range(1, 41):
        seconds = 0.999 if step % 2 else 0.001
        metrics = {
            "perf/step_time_seconds": seconds,
            "perf/per_device_tokens_per_sec": 500 / seconds,
            "perf/mfu": 0.2 / seconds,
        }
        progress.on_step_end(None, durax.Status("training", step, 99, metrics=metrics))
    speeds = {message.partition("  ")[2] for message in caplog.messages}
    assert speeds == {"0.500 s/step  1,000 tokens/s/device  MFU 40.0%"}


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_the_cursor_back(tmp_path):
    screen, terminal = pty.openpty()
    arguments = tiny_arguments(tmp_path, steps=20)
    process = start_durax("train", *arguments, stderr=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as reader, pytest.raises(OSError):
        while chunk := reader.read(4096):  # Linux ends a terminal's output with an error
            shown += chunk
    assert (process.communicate(timeout=60)[0], process.returncode) == ("", 0)
    text = re.sub(r"\x1b\[[0-9;?]*\w", "", shown.decode())
    assert re.search(r"training \S+ 20/20", text)
    assert "step 10/20  loss" in text
    assert text.rstrip().endswith(f"Finished at step 20. The run is in {tmp_path}/default")
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")
