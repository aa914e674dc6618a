import pytest

from durax.config import load_config
from durax.config.loading import preset_names
from durax.convert.export import describe
from tests.model.architectures import outline

# The parameters of the model that each preset's first line names. A tied head counts once,
# routers' biases and layers' scalars count, and layers of multi-token prediction don't.
PUBLISHED = {
    "deepseek2-16b": 15_706_484_224,
    "deepseek3-671b": 671_026_419_200,
    "kimi-k2-1t": 1_026_408_232_448,
    "gpt-oss-20b": 20_914_757_184,
    "gpt-oss-120b": 116_829_156_672,
    "olmo2-1b": 1_484_916_736,
    "olmo2-7b": 7_298_617_344,
    "olmo2-13b": 13_716_198_400,
    "olmo2-32b": 32_234_279_936,
    "olmo3-7b": 7_298_011_136,
    "olmo3-7b-pt": 7_298_011_136,
    "olmo3-32b": 32_233_522_176,
    "qwen3-next-80b-a3b": 79_674_391_296,
    "smollm3-3b": 3_075_098_624,
    "gemma2-2b": 2_614_341_888,
    "gemma2-9b": 9_241_705_984,
    "gemma2-27b": 27_227_128_320,
    "gemma3-1b": 999_885_952,
    "gemma3-4b": 3_880_263_168,
    "gemma3-12b": 11_766_034_176,
    "gemma3-27b": 27_009_346_304,
    "gemma4-26b": 25_233_141_790,
    "gemma4-31b": 30_697_345_340,
    "gpt2": 124_439_808,
    "llama2-7b": 6_738_415_616,
    "llama2-13b": 13_015_864_320,
    "llama2-70b": 68_976_648_192,
    "llama3-8b": 8_030_261_248,
    "llama3-70b": 70_553_706_496,
    "llama3-405b": 405_853_388_800,
    "llama3.1-8b": 8_030_261_248,
    "llama3.1-70b": 70_553_706_496,
    "llama3.1-405b": 405_853_388_800,
    "llama3.2-1b": 1_235_814_400,
    "llama3.2-3b": 3_212_749_824,
    "llama3.3-70b": 70_553_706_496,
    "mistral-7b": 7_241_732_096,
    "mixtral-8x7b": 46_702_792_704,
    "mixtral-8x22b": 140_630_071_296,
    "qwen2.5-0.5b": 494_032_768,
    "qwen2.5-1.5b": 1_543_714_304,
    "qwen2.5-3b": 3_085_938_688,
    "qwen2.5-7b": 7_615_616_512,
    "qwen2.5-14b": 14_770_033_664,
    "qwen2.5-32b": 32_763_876_352,
    "qwen2.5-72b": 72_706_203_648,
    "qwen3-0.6b": 596_049_920,
    "qwen3-1.7b": 1_720_574_976,
    "qwen3-4b": 4_022_468_096,
    "qwen3-8b": 8_190_735_360,
    "qwen3-14b": 14_768_307_200,
    "qwen3-32b": 32_762_123_264,
    "qwen3-30b-a3b": 30_532_122_624,
    "qwen3-235b-a22b": 235_093_634_560,
    "qwen3-480b-a35b": 480_154_875_392,
    "qwen3.5-0.8b": 752_393_024,
    "qwen3.5-2b": 1_881_825_088,
    "qwen3.5-4b": 4_205_751_296,
    "qwen3.5-9b": 8_953_803_264,
    "qwen3.5-27b": 26_895_998_464,
    "qwen3.5-35b-a3b": 34_660_610_688,
    "qwen3.5-122b-a10b": 122_111_526_912,
    "qwen3.5-397b-a17b": 396_346_350_336,
    "smollm2-135m": 134_515_008,
    "smollm2-360m": 361_821_120,
    "smollm2-1.7b": 1_711_376_384,
}
# By the start of a preset's name; the first match counts. Other presets begin with their type.
MODEL_TYPES = {
    "deepseek2": "deepseek_v2",
    "deepseek3": "deepseek_v3",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gpt-oss": "gpt_oss",
    "kimi": "deepseek_v3",
    "llama": "llama",
    "qwen2.5": "qwen2",
    "qwen3.5-35b": "qwen3_5_moe_text",
    "qwen3.5-122b": "qwen3_5_moe_text",
    "qwen3.5-397b": "qwen3_5_moe_text",
    "qwen3.5": "qwen3_5_text",
    "qwen3-next": "qwen3_next",
    "qwen3-30b": "qwen3_moe",
    "qwen3-235b": "qwen3_moe",
    "qwen3-480b": "qwen3_moe",
    "smollm2": "llama",
}


@pytest.mark.parametrize("name", preset_names())
def test_a_preset_has_its_published_size_and_exports_as_its_own_family(name):
    config = load_config(model_name=name)
    assert outline(config).parameter_count == PUBLISHED[name.removesuffix("-base")]
    types = (model_type for start, model_type in MODEL_TYPES.items() if name.startswith(start))
    assert describe(config)["model_type"] == next(types, name.partition("-")[0])


@pytest.mark.long
@pytest.mark.parametrize("name", preset_names())
def test_transformers_builds_a_model_of_that_size_from_the_presets_export(name):
    from tests.convert.hf.reference import torch, transformers

    settings = describe(load_config(model_name=name))
    config = transformers.AutoConfig.for_model(**settings, pad_token_id=None)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    saved = ("correction_bias", "layer_scalar")
    buffers = [buffer for key, buffer in model.named_buffers() if key.endswith(saved)]
    assert (
        sum(tensor.numel() for tensor in (*model.parameters(), *buffers))
        == PUBLISHED[name.removesuffix("-base")]
    )
