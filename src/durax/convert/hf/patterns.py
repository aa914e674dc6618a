"""Patterns of layers: a letter for each layer here, and a list of names in config.json."""

from collections.abc import Mapping, Sequence


def repeated(pattern: str, layers: int) -> str:
    return (pattern * layers)[:layers]


def shortest_period(letters: str) -> str:
    periods = (letters[:size] for size in range(1, len(letters) + 1))
    return next(period for period in periods if repeated(period, len(letters)) == letters)


def read_layer_types(layer_types: Sequence[str], names: Mapping[str, str]) -> str:
    letters = {name: letter for letter, name in names.items()}
    for name in set(layer_types) - letters.keys():
        raise ValueError(f"the layer type `{name}` is not supported")
    return "".join(letters[name] for name in layer_types)
