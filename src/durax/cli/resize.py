import argparse

from durax.config import load_config_from_arguments
from durax.config.config import absolute


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    parser.add_argument("weights", metavar="WEIGHTS", help="whatever load_parameters_path takes")
    parser.add_argument(
        "settings",
        nargs="*",
        default=[],
        metavar="key=value",
        help="tokenizer_path, base_num_decoder_layers or keep_layers, num_experts and the other "
        "keys of experts, mtp_num_layers",
    )
    parser.add_argument(
        "--out",
        required=True,
        metavar="DIR",
        help="a new or empty folder, for load_parameters_path",
    )
    options = parser.parse_intermixed_args(arguments)
    source = options.weights.replace("$", "$$")  # the shell has expanded it already
    config = load_config_from_arguments([*options.settings, f"load_parameters_path={source}"])

    import jax

    from durax.convert.resize import resize

    # The accelerators may be busy with the run that made the weights.
    jax.config.update("jax_platforms", "cpu")
    resize(config, options.out)
    print(absolute(options.out))
    return 0
