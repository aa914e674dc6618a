import itertools
import types

import numpy as np
import pytest
import tokenizers

from durax.config import load_config
from durax.errors import ConfigError, DuraxError
from durax.model import sampling
from tests.convert.hf import reference
from tests.convert.hf.reference import torch, transformers


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(sampling, "PIECE", 8)


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("gemma3", {"scan_layers": True}),
        ("gpt2", {}),
        pytest.param(
            "mixtral", {"devices": 4, "ici_tensor_parallelism": 2}, marks=pytest.mark.slow
        ),
    ],
)
def test_the_cache_gives_the_logits_of_a_full_forward_pass(case, settings, tmp_path):
    tokens = reference.TOKENS[0].tolist()
    expected = reference.their_logits(reference.save_tiny(case, tmp_path))[0]
    _, model, params = reference.load_in_durax(tmp_path, **settings)
    cuts = [0, 19, 20, 21, 22, 30, 31, 40]
    with model.context():
        reader = sampling.CachedReader(model, params, len(tokens))
        logits = [reader.read(tokens[start:end]) for start, end in itertools.pairwise(cuts)]
    reference.assert_same_logits(np.stack(logits), expected[np.array(cuts[1:]) - 1])


def test_greedy_tokens_are_those_of_transformers_within_the_context_and_past_it(tmp_path):
    theirs = reference.save_tiny("gpt2", tmp_path, n_positions=16)
    config, model, params = reference.load_in_durax(tmp_path, temperature=0, max_new_tokens=25)
    prompt = reference.TOKENS[0, :5].tolist()
    with model.context():
        ours = list(sampling.sample(model, params, prompt, config, vocab_size=100))

    tokens, start = list(prompt), 0
    for _ in range(25):
        if len(tokens) - start > 16:
            start = len(tokens) - 8
        tokens.append(int(reference.their_logits(theirs, [tokens[start:]])[0, -1, :100].argmax()))
    assert ours == tokens[5:]
    with pytest.raises(ConfigError, match="has 17 tokens, and the model's context 16"):
        next(sampling.sample(model, params, tokens[:17], config, vocab_size=100))


WORDS = ["<s>", "</s>", "<turn>", "<unk>", "the", "otter", "found", "pebbles"]


def save_reciter(folder, stop_ids, after_otter=2):
    """A model that goes on from `the` with `otter <turn> found pebbles </s>`."""
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: id_ for id_, word in enumerate(WORDS)}, "<unk>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(WORDS[:4])
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=9, num_hidden_layers=1, max_position_embeddings=32, eos_token_id=1, **sizes
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_("norm" in name)
    for place, (token, following) in enumerate(itertools.pairwise([4, 5, after_otter, 6, 7, 1])):
        model.model.embed_tokens.weight[token, place] = model.lm_head.weight[following, place] = 1
    model.generation_config.eos_token_id = stop_ids
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    ("stop_ids", "after_otter", "text"),
    [
        ([1], 2, "the otter found pebbles\n"),
        ([1, 2], 2, "the otter\n"),
        ([1, 8], 8, "the otter\n"),  # past the tokenizer's last id
    ],
)
def test_a_text_ends_at_any_stop_id(stop_ids, after_otter, text, durax_says, tmp_path):
    save_reciter(tmp_path / "model", stop_ids, after_otter)
    durax_says("export", f"load_parameters_path={tmp_path}/model", "--out", tmp_path / "export")
    for name in ("model", "export"):
        asked = f"load_parameters_path={tmp_path / name}", "prompt=the", "temperature=0"
        assert durax_says("generate", *asked, "jax_cache_dir=") == text


@pytest.mark.slow
@pytest.mark.parametrize(("stop_ids", "until"), [([1, 2], ["\n"]), ([1], ["<turn>"])])
def test_the_harness_stops_at_special_tokens_too(stop_ids, until, tmp_path):
    harness = pytest.importorskip("durax.lm_eval")
    save_reciter(tmp_path, stop_ids)
    request = types.SimpleNamespace(args=("the", {"until": until, "max_gen_toks": 8}))
    assert harness.DuraxLM(tmp_path, jax_cache_dir="").generate_until([request]) == ["otter"]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.0, 0, 1.0), (0.5, 7, 1.0), (2.0, 0, 0.6), (0.8, 20, 0.9), (1.0, 999, 1e-9), (1e-9, 0, 1.0)],
)
def test_chances_are_those_of_transformers(temperature, top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 2, 50).astype(np.float32)
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or len(logits)),
            transformers.TopPLogitsWarper(top_p),
        ]
    )
    expected = warpers(None, torch.tensor(logits)[None]).softmax(-1)[0].numpy()
    options = load_config(temperature=temperature, top_k=top_k, top_p=top_p).sampling
    np.testing.assert_allclose(sampling.probabilities(logits, options), expected, atol=1e-6)


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_overflowed_are_an_error(temperature):
    with pytest.raises(DuraxError, match="not finite"):
        sampling.probabilities(np.array([0, np.nan]), load_config(temperature=temperature).sampling)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"max_target_length": 64}, 64),
        ({"max_position_embeddings": 64}, 64),
        ({"model_name": "llama2-7b", "max_target_length": 512}, 4096),
        ({"model_name": "llama2-7b", "max_target_length": 16384}, 16384),
        ({"model_name": "gpt2"}, 1024),
    ],
)
def test_the_context(settings, expected):
    assert sampling.context_length(load_config(**settings)) == expected
