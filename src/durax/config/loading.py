"""Stacking the layers: defaults, preset, the user's files, M_ variables, overrides."""

import functools
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from durax.config import maxtext, monitoring, variables
from durax.config.checks import find_conflicts
from durax.config.config import Config
from durax.config.files import BUNDLED, locate, read_settings
from durax.config.maxtext_keys import ALIASES
from durax.config.mistakes import quoted, report, suggestion, unknown_key
from durax.config.origins import DEFAULT, Origin, Setting, Settings
from durax.config.phases import mistakes_in_phases, read_phases
from durax.config.schema import SECTION_OF_KEY
from durax.config.unused import unused_settings
from durax.errors import ConfigError

logger = logging.getLogger(__name__)

PRESETS = BUNDLED / "configs" / "models"


def load_config(path: str | os.PathLike[str] | None = None, /, **overrides: Any) -> Config:
    """Read a config file, or only the defaults, and apply `key=value` overrides on top."""
    return _resolve(path, {k: Setting(v, Origin("Python")) for k, v in overrides.items()})


def load_config_from_arguments(arguments: Sequence[str]) -> Config:
    """Read `[CONFIG] key=value ...` as typed on a command line."""
    path = None
    overrides: Settings = {}
    for position, argument in enumerate(arguments):
        key, equals, value = argument.partition("=")
        if position == 0 and (not equals or (not key.isidentifier() and locate(argument))):
            path = argument
        elif not equals:
            raise ConfigError(f"`{argument}` should be key=value, with no space around the `=`")
        else:
            # Scripts append overrides to their own arguments, so here a repeat is no mistake.
            if key in overrides and overrides[key].value != value:
                logger.warning("%s is on the command line twice; the last value counts", key)
            overrides[key] = Setting(value, Origin("the command line"))
    return _resolve(path, overrides)


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yml"))


def default_values() -> dict[str, Any]:
    """Every key's default, as `Config.values()` gives it."""
    return Config.from_settings(_defaults()).values()


def stored(values: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config's values. A key that came after it was written had its default."""
    return default_values() | {"data_reading_version": 1} | dict(values)


def _resolve(path: str | os.PathLike[str] | None, overrides: Settings) -> Config:
    mistakes: list[str] = []
    files = _file_layers(os.fspath(path), "", [], mistakes) if path is not None else []
    chosen: Settings = {}
    foreign: Settings = {}
    beneath: Settings = {}
    if files and maxtext.is_its_base_file(files[0]):
        # As in MaxText, these are defaults that a preset changes. Its empty values name nothing.
        theirs = _in_our_keys(files.pop(0), foreign, mistakes)
        beneath = {k: s for k, s in theirs.items() if s.value and k != "tokenizer_type"}
    for layer in (*files, _environment(os.environ), overrides):
        chosen |= _in_our_keys(layer, foreign, mistakes)
    preset = _preset((beneath | chosen).get("model_name"), mistakes)
    settings = _defaults() | beneath | preset | chosen
    translation = maxtext.translate(foreign, settings, _defaults() | preset)
    config = _checked(settings | translation.settings, mistakes + translation.mistakes)
    phases = [phase.config for phase in read_phases(config)]
    unused = unused_settings(phases, default_values())
    for notice in (*translation.notices, *unused, *monitoring.notices(config.evaluation)):
        logger.warning("%s", notice)
    return config


def _checked(settings: Settings, mistakes: list[str]) -> Config:
    """The config, unless there are mistakes: these, or any in the settings."""
    bad = variables.expand_paths(settings) | Config.unchecked(settings)[1]
    # With defaults in place of the bad values, the rules about the other keys can be checked too.
    config, _ = Config.unchecked(settings | {key: _defaults()[key] for key in bad})
    assert config is not None
    conflicts = [c for c in find_conflicts(config) if bad.keys().isdisjoint(c[1:])]
    found = [*mistakes, *bad.values(), *(str(config.error(*c)) for c in conflicts)]
    if found := found + mistakes_in_phases(config, bad):
        raise report(found)
    return monitoring.with_implied_mode(config)


@functools.cache
def _defaults() -> Settings:
    path, mistakes = BUNDLED / "base.yml", list[str]()
    settings = read_settings(str(path), mistakes)
    for key in settings.keys() - SECTION_OF_KEY.keys():
        mistakes.append(unknown_key(key, settings[key].origin))
    for key in SECTION_OF_KEY.keys() - settings.keys():
        mistakes.append(f"{path} holds the defaults, but `{key}` is missing there")
    mistakes = mistakes or list(Config.unchecked(settings)[1].values())
    if mistakes:
        raise report(mistakes)
    return {key: Setting(value, DEFAULT) for key, (value, _) in settings.items()}


def _file_layers(
    name: str, folder: str, children: list[str], mistakes: list[str]
) -> list[Settings]:
    """A file's settings, after those of its `base_config` chain."""
    path = locate(name, folder)
    if path is None:
        named_by = f", the base_config of {children[-1]}," if children else ""
        raise ConfigError(f"the config file {name}{named_by} doesn't exist")
    if os.path.realpath(path) in map(os.path.realpath, children):
        raise ConfigError(f"base_config goes round in a cycle: {' -> '.join([*children, path])}")
    settings = read_settings(path, mistakes)
    parent = settings.pop("base_config", None)
    defaults = _defaults()
    # A copy of an earlier release's base.yml lacks the later keys, hence the low share.
    is_copy = os.path.basename(path) == "base.yml" and len(settings) > len(defaults) / 4
    if is_copy and parent is None:
        # What a copy of base.yml leaves as it was is still a default, which a preset may change.
        settings = {
            k: s for k, s in settings.items() if k not in defaults or s.value != defaults[k].value
        }
    if parent is None or not parent.value:
        return [settings]
    try:
        parent_name = variables.expand(str(parent.value))
    except variables.UnsetVariableError as error:
        raise ConfigError(f"{quoted('base_config', parent)}: {error}") from None
    parents = _file_layers(parent_name, os.path.dirname(path), [*children, path], mistakes)
    return [*parents, settings]


def _preset(model_name: Setting | None, mistakes: list[str]) -> Settings:
    name, origin = model_name or _defaults()["model_name"]
    if name == "default":
        return {}
    if name not in preset_names():
        hint = suggestion(str(name), preset_names()) or f"choose from {', '.join(preset_names())}"
        mistakes.append(f"model_name={name} (from {origin}): there is no such preset; {hint}")
        return {}
    settings: Settings = {}
    for layer in _file_layers(f"{name}.yml", str(PRESETS), [], mistakes):
        settings |= _in_our_keys(layer, {}, mistakes)
    origin = Origin(f"the {name} preset", is_preset=True)
    return {key: Setting(value, origin) for key, (value, _) in settings.items()}


def _environment(environment: Mapping[str, str]) -> Settings:
    settings = {}
    for variable, value in environment.items():
        key = variable.removeprefix("M_").lower()
        # Other programs use the prefix too, so only what resembles a key is taken for one.
        if variable.startswith("M_") and (maxtext.has_key(key) or suggestion(key, SECTION_OF_KEY)):
            settings[key] = Setting(value, Origin(f"the variable {variable}"))
    return settings


def _in_our_keys(layer: Settings, foreign: Settings, mistakes: list[str]) -> Settings:
    """The layer's settings under our names. Those that only MaxText has go into `foreign`."""
    settings: Settings = {}
    for written_key, setting in layer.items():
        key = ALIASES.get(written_key, written_key)
        if written_key in ALIASES and str(setting.value) == "None":
            continue  # MaxText's way of asking for the default
        if written_key in ALIASES and setting.value:
            foreign[written_key] = setting
        if key not in SECTION_OF_KEY and maxtext.has_key(key):
            foreign[key] = setting
        elif key not in SECTION_OF_KEY:
            mistakes.append(unknown_key(key, setting.origin))
        elif key in settings and setting.value and settings[key].value:
            mistakes.append(
                f"`{written_key}` (from {setting.origin}) sets `{key}` again. Keep one."
            )
        elif setting.value or key not in settings:
            settings[key] = setting
    return settings
