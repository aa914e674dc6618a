import argparse

from durax.cli.arguments import parse_with_config


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    config, _ = parse_with_config(parser, arguments)

    from durax.eval.evaluator import evaluator_for, open_trained
    from durax.logging.json_lines import to_json
    from durax.parallel import hosts

    config, model, weights = open_trained(config)
    metrics = evaluator_for(config, model, weights).run(weights.load(model.template))
    if hosts.index() == 0:
        print(to_json(metrics))
    return 0
