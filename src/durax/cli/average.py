import argparse

from durax.config.config import absolute


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    parser.add_argument(
        "checkpoints",
        nargs="+",
        metavar="CHECKPOINT",
        help="such as runs/NAME/checkpoints/900; a run's folder means its newest",
    )
    parser.add_argument(
        "--out",
        required=True,
        metavar="DIR",
        help="a new or empty folder, for load_parameters_path",
    )
    options = parser.parse_intermixed_args(arguments)

    import jax

    from durax.convert.average import average

    # The accelerators may be busy with the run itself.
    jax.config.update("jax_platforms", "cpu")
    average(options.checkpoints, options.out)
    print(absolute(options.out))
    return 0
