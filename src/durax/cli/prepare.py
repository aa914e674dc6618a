import argparse
import contextlib

from durax.cli.arguments import parse_with_config
from durax.config.phases import read_phases


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    config, _ = parse_with_config(parser, arguments)
    if config.data.dataset_type == "synthetic":
        print("Synthetic data needs no preparing.")
        return 0

    from durax.data import workers
    from durax.data.corpus import Corpus
    from durax.data.phases import prepare_phases
    from durax.data.tokenizer import load_tokenizer
    from durax.data.vocabulary import vocabulary_size
    from durax.train.resolve import as_training_would_start, newest_manifest

    config = as_training_would_start(config, newest_manifest(config.run_dir))
    tokenizer = load_tokenizer(config.data)
    phases = read_phases(config)
    corpora: dict[str, Corpus] = {}  # by the line that sums each up
    with contextlib.ExitStack() as stack:
        engine: workers.Engine = workers.run_locally
        if config.data.prepare_engine == "ray":
            engine = stack.enter_context(workers.ray_engine(config.data.ray_address))
        for split in "train", "eval":
            for mixture in prepare_phases(phases, split, tokenizer, engine=engine, recheck=True):
                corpora |= {f"{split} {rows.corpus.summary()}": rows.corpus for rows in mixture}
    vocabulary_size(config, tokenizer, list(corpora.values()))
    print(*corpora, f"The tokens are in {config.token_cache_dir}", sep="\n")
    return 0
