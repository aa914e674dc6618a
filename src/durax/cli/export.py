import argparse
import typing

from durax.cli.arguments import parse_with_config
from durax.config.config import absolute
from durax.config.schema import FloatType


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="a new or empty folder, or an earlier export"
    )
    parser.add_argument(
        "--dtype", choices=typing.get_args(FloatType), help="the default is the weights' own type"
    )
    config, options = parse_with_config(parser, arguments)

    import jax

    from durax.convert.export import export, select_for_export

    # The accelerators may be busy with the run itself.
    jax.config.update("jax_platforms", "cpu")
    config, weights = select_for_export(config)
    asked = None if config.is_default("weight_dtype") else config.execution.weight_dtype
    export(config, weights, options.out, options.dtype or asked)
    print(absolute(options.out))
    return 0
