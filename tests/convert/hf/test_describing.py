import collections
import random

from durax.config import load_config
from durax.config.loading import preset_names
from durax.config.schema import ARCHITECTURE_KEYS
from durax.convert.export import describe
from durax.convert.hf.config import read_config
from durax.errors import ConfigError


def test_any_mix_of_the_presets_options_is_exported_or_refused_by_name():
    """Training asks this at its start, so no combination may raise anything else."""
    names = {name.partition("-")[0]: name for name in preset_names()}.values()
    presets = [load_config(model_name=name, base_num_decoder_layers=8) for name in names]
    draw, outcomes = random.Random(0), collections.Counter()
    for _ in range(150):
        base, other = draw.sample(presets, 2)
        keys = [key for key in ARCHITECTURE_KEYS if getattr(base, key) != getattr(other, key)]
        changes = {key: getattr(other, key) for key in draw.sample(keys, min(len(keys), 3))}
        try:
            described = describe(base.replace(**changes))
        except ConfigError as error:
            outcomes["no family" if "The nearest is" in str(error) else "no model"] += 1
        else:
            assert read_config(described, "the export")[1]["base_num_decoder_layers"] == 8
            outcomes["exported"] += 1
    assert min(outcomes["no family"], outcomes["exported"]) > 20
