import argparse

from durax.cli.arguments import parse_with_config


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    config, _ = parse_with_config(parser, arguments)

    from durax.data.vocabulary import refuse_tasks_as_bytes
    from durax.eval.evaluator import load_evaluator
    from durax.eval.trained import open_trained
    from durax.logging.json_lines import to_json
    from durax.parallel import hosts

    config, model, weights = open_trained(config)
    if weights.checkpoint and (weights.checkpoint.progress.get("data") or {}).get("token_files"):
        refuse_tasks_as_bytes(config, config.model.vocab_size)
    # A published model has not trained on the default corpus, so tasks come without its loss.
    is_only_tasks = config.evaluation.eval_tasks and not weights.checkpoint
    evaluator = load_evaluator(config, model, documents=[] if is_only_tasks else None)
    if evaluator is None:
        raise config.error("there is nothing to evaluate", "eval_files", "eval_tasks")
    metrics = evaluator.run(weights.load(model.template))
    if hosts.index() == 0:
        print(to_json(metrics))
    return 0
