"""Solved examples before each item of a task, picked and written as lm-evaluation-harness does."""

import collections
import random
from collections.abc import Sequence

from durax.errors import InputError
from durax.eval.task_layouts import Item, is_mmlu, split_heading

_SEED = 1234  # the harness's default


def with_examples(items: Sequence[Item], count: int, others: Sequence[Item] | None) -> list[Item]:
    """The examples come from `others`, or else from the items. No item is its own example."""
    pools = collections.defaultdict[str, list[str]](list)  # MMLU has one for each subject
    for item in others or items:
        pools[split_heading(item)[0]].append(_solved(item))
    takes_the_first, generator = all(map(is_mmlu, items)), random.Random(_SEED)
    # Among the items themselves the harness draws one more, in case it draws the item.
    draws = count if others else count + 1

    prompted = []
    for item in items:
        (heading, question), own = split_heading(item), _solved(item)
        pool = pools[heading]
        drawn = pool[:draws] if takes_the_first else generator.sample(pool, min(draws, len(pool)))
        examples = [example for example in drawn if example != own][:count]
        if len(examples) < count:
            rest = [example for example in pool if example != own]
            if len(rest) < count:
                raise InputError(f"only {len(rest)} examples can go before {item.context[:100]!r}")
            examples = rest[:count] if takes_the_first else generator.sample(rest, count)
        prompted.append(item._replace(context=heading + "\n\n".join([*examples, question])))
    return prompted


def _solved(item: Item) -> str:
    # The harness puts a space before LAMBADA's last word, which already has one.
    joint = item.joint * 2 if len(item.choices) == 1 else item.joint
    return split_heading(item)[1] + joint + item.choices[item.answer]
