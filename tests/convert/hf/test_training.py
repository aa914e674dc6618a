import jax
import numpy as np

import durax
from durax.data.datasets import load_training_data
from tests.convert.hf import reference
from tests.convert.hf.reference import torch
from tests.helpers import TINY, losses


def test_ten_adamw_steps_give_the_losses_of_pytorch(tmp_path):
    model = reference.save_tiny("llama3", tmp_path / "llama")
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 100)
    config = durax.load_config(
        load_parameters_path=tmp_path / "llama",
        base_output_directory=tmp_path,
        train_files=tmp_path / "text.txt",
        tokenizer_path="bytes",
        steps=10,
        global_batch_size=4,
        learning_rate=1e-2,
        warmup_steps_fraction=0,
        learning_rate_final_fraction=1,
        matmul_precision="highest",
        enable_checkpointing=False,
        **{
            key: TINY[key]
            for key in ("dtype", "max_target_length", "eval_interval", "jax_cache_dir")
        },
    )
    with durax.Trainer(config, devices=jax.devices()[:1]) as trainer:
        trainer.fit()

    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.95), eps=1e-8)
    data, expected = load_training_data(trainer.config), []
    for step in range(10):
        batch = jax.tree.map(lambda x: torch.tensor(x).long(), data.rows(4 * step, 4))
        same = batch.segment_ids[:, None, :, None] == batch.segment_ids[:, None, None, :]
        mask = torch.where(same.tril(), 0.0, -1e30)
        logits = model(batch.inputs, attention_mask=mask, position_ids=batch.positions).logits
        counted = batch.segment_ids != 0
        loss = torch.nn.functional.cross_entropy(logits[counted], batch.targets[counted])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        expected.append(loss.item())

    assert expected[-1] < expected[0] - 1
    np.testing.assert_allclose(list(losses(config.run_dir).values()), expected, atol=1e-4, rtol=0)
