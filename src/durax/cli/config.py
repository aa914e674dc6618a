import argparse
import io
import logging
import sys

from durax.cli.arguments import parse_with_config

logger = logging.getLogger(__name__)


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    config, _ = parse_with_config(parser, arguments)
    if (config.model_size or config.tokens_per_parameter) and not config.has_start:
        from durax.train.resolve import with_vocabulary

        if config.vocab_size == -1 and config.train_files and config.is_default("tokenizer_path"):
            logger.info("The vocabulary is that of bytes. For token files, set vocab_size.")
        config = with_vocabulary(config)  # the sizes depend on it
    if isinstance(sys.stdout, io.TextIOWrapper):  # a config file is UTF-8, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    print(config.to_yaml(), end="")
    return 0
