"""Conversations, against transformers' apply_chat_template and TRL's rules for masks."""

import json
import os
import re

import pyarrow
import pyarrow.parquet
import pytest

from durax.data import hub
from durax.errors import RetryableError
from tests.data.corpora import DOCUMENTS, write, write_tokenizer
from tests.data.reading import documents, refusal, rows, summary

transformers = pytest.importorskip("transformers")

# In these templates, « and » enclose what the assistant should learn.
PLAIN = """\
{% if tools %}{{ tools | tojson }}{% endif %}{{ 'Think.' if enable_thinking | default(true) }}
{% for m in messages %}
{% if m.role == "robot" %}{{ raise_exception("no such role") }}{% endif %}
<s>{{ m.role }}:
{% if m.role == "assistant" %}«{{ m.content | trim }}{{ m.tool_calls | tojson if m.tool_calls }}</s>
»{% else %}{{ m.content }}</s>
{% endif %}
{% endfor %}
{% if add_generation_prompt %}<s>assistant:
{% endif %}"""
# As Qwen3's does, it keeps the reasoning only since the last question.
REWRITING = (
    "{% set last = namespace(question=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set last.question = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}<s>{{ m.role }}:\n{% if m.role == 'assistant' %}«"
    "{% if loop.index > last.question %}[{{ m.reasoning_content }}]{% endif %}"
    "{{ m.content | trim }}"
    "{% for c in m.tool_calls %}{{ ' ' if m.content }}{{ c.function | tojson }}{% endfor %}</s>»"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    "{{ '<s>assistant:\n' if add_generation_prompt }}"
)


def call(name, **arguments):
    return [{"type": "function", "function": {"name": name, "arguments": arguments}}]


MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Größe? </s>"},
    {"role": "assistant", "content": " The first 🙂 ", "reasoning_content": "Hm."},
    {"role": "user", "content": "And?"},
    {"role": "assistant", "content": "The end."},
]
RECORDS = [
    {"messages": MESSAGES},
    {
        "messages": [
            {"role": "user", "content": "Tide?"},
            {"role": "assistant", "tool_calls": call("tide", port="Oban"), "thinking": "Look."},
            {"role": "tool", "content": "high"},
            {"role": "assistant", "content": "So:", "tool_calls": call("moon", day=3)},
            *MESSAGES[3:],
        ],
        "tools": [{"name": "<größe>", "parameters": {"port": "string"}}],
        "chat_template_kwargs": {"enable_thinking": False},
    },
    {"messages": MESSAGES[2:], "tools": [{"name": "moon", "parameters": {"day": "integer"}}]},
]
COMPLETION_ONLY = {"sft_train_on_completion_only": True}


def tagged(template):
    return template.replace("«", "{% generation %}").replace("»", "{% endgeneration %}")


def untagged(template):
    return re.sub("[«»]", "{##}", template)


@pytest.fixture
def tokenizer(tmp_path):
    (folder := tmp_path / "tokenizer").mkdir()
    write_tokenizer(folder / "tokenizer.json")
    (folder / "chat_template.jinja").write_text(tagged(PLAIN))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return folder


def write_records(path, records):
    """As JSON Lines, as Parquet of structs, or as `datasets` saves a table with its JSON type."""
    lines = path.with_suffix(".jsonl")
    lines.write_text("".join(json.dumps(record) + "\n" for record in records))
    if path.name == "structs.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), path)
    elif path != lines:
        import datasets

        table = datasets.Dataset.from_json(str(lines), cache_dir=str(path.parent / "cache"))
        assert "Json" in str(table.features["messages"])
        table.to_parquet(path) if path.suffix else table.save_to_disk(path)
    return path


def reference(folder, record, key="messages", **options):
    library = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    options |= record.get("chat_template_kwargs", {})
    return library.apply_chat_template(record[key], record.get("tools"), **options)


def masked(ids, mask):
    return [
        ids[0],
        *(id_ if learned else -1 for id_, learned in zip(ids[1:], mask[1:], strict=True)),
    ]


def with_assistant_mask(folder, record, template):
    options = {"chat_template": tagged(template), "return_assistant_tokens_mask": True}
    theirs = reference(folder, record, **options)
    return masked(theirs["input_ids"], theirs["assistant_masks"])


@pytest.mark.parametrize("name", ["a.jsonl", "structs.parquet", "json.parquet", "saved"])
def test_every_format_gives_the_ids_and_mask_of_transformers(tmp_path, tokenizer, name):
    path = write_records(tmp_path / name, RECORDS)
    ids = [reference(tokenizer, record)["input_ids"] for record in RECORDS]
    assert documents(tmp_path, path, tokenizer_path=tokenizer) == ids
    expected = [with_assistant_mask(tokenizer, record, PLAIN) for record in RECORDS]
    assert documents(tmp_path, path, tokenizer_path=tokenizer, **COMPLETION_ONLY) == expected


@pytest.mark.parametrize("template", [PLAIN, REWRITING], ids=["plain", "rewriting"])
def test_a_template_without_generation_tags_gets_the_mask_that_they_would_give(
    tmp_path, tokenizer, template
):
    (tokenizer / "chat_template.jinja").write_text(untagged(template))
    path = write_records(tmp_path / "a.jsonl", RECORDS)
    expected = [with_assistant_mask(tokenizer, record, template) for record in RECORDS]
    assert documents(tmp_path, path, tokenizer_path=tokenizer, **COMPLETION_ONLY) == expected


@pytest.mark.slow
def test_a_published_template(tmp_path):
    try:
        folder = hub.download("HuggingFaceTB/SmolLM2-135M-Instruct", ["tokenizer*", "chat_*"])
    except RetryableError as error:
        pytest.skip(f"the Hugging Face Hub is out of reach: {error}")
    library = transformers.AutoTokenizer.from_pretrained(folder)
    path = write_records(tmp_path / "a.jsonl", [{"messages": MESSAGES[1:]}])
    [row] = rows(tmp_path, path, tokenizer_path=folder, **COMPLETION_ONLY)
    assert row["inputs"] == library.apply_chat_template(MESSAGES[1:])["input_ids"][:-1]
    learned = library.decode([id_ for id_ in row["targets"] if id_ >= 0])
    assert learned == " The first 🙂 <|im_end|>\nThe end.<|im_end|>\n"


def test_the_template_for_tools_is_chosen_as_transformers_does(tmp_path, tokenizer):
    (tokenizer / "additional_chat_templates").mkdir()
    (tokenizer / "additional_chat_templates/tool_use.jinja").write_text(f"Tools! {tagged(PLAIN)}")
    path = write_records(tmp_path / "a.jsonl", RECORDS)
    ids = [reference(tokenizer, record)["input_ids"] for record in RECORDS]
    assert documents(tmp_path, path, tokenizer_path=tokenizer) == ids
    texts = [row["text"] for row in rows(tmp_path, path, tokenizer_path=tokenizer)]
    assert ["Tools!" in text for text in texts] == [False, True, True]


def test_the_date_in_a_template_never_changes(tmp_path, tokenizer):
    (tokenizer / "chat_template.jinja").write_text("""<s>{{ strftime_now("%d %b %Y") }}</s>""")
    [row] = rows(
        tmp_path, write_records(tmp_path / "a.jsonl", RECORDS[:1]), tokenizer_path=tokenizer
    )
    assert row["text"] == "01 Jan 2025"


@pytest.mark.parametrize("columns", ["text", "[prompt,completion]"])
def test_a_completion_starts_where_the_prompts_ids_end(tmp_path, tokenizer, columns):
    record = {"prompt": MESSAGES[:4], "completion": MESSAGES[4:]}
    ids = reference(tokenizer, RECORDS[0])["input_ids"]
    prompt = reference(tokenizer, record, "prompt", add_generation_prompt=True)["input_ids"]
    start = len(os.path.commonprefix([prompt, ids]))  # noqa: RUF071
    asked = COMPLETION_ONLY | {"tokenizer_path": tokenizer, "train_data_columns": columns}
    path = write_records(tmp_path / "a.jsonl", [record])
    assert documents(tmp_path, path, **asked) == [
        masked(ids, [at >= start for at in range(len(ids))])
    ]

    texts = {"prompt": "And?", "completion": "The end."}
    turns = {"prompt": MESSAGES[:2], "completion": MESSAGES[2:]}
    path = write_records(tmp_path / "a.jsonl", [texts, turns])
    same = {"messages": MESSAGES[3:]}, RECORDS[0]
    assert documents(tmp_path, path, **asked) == [
        with_assistant_mask(tokenizer, r, PLAIN) for r in same
    ]


def test_without_a_template_two_texts_are_tokenized_as_one(tmp_path):
    library = write_tokenizer(tmp_path / "tokenizer.json")
    record = {"prompt": "It has two par", "completion": "agraphs.</s>"}
    ids = [1, *library.encode("It has two paragraphs.").ids, 0]
    start = len(os.path.commonprefix([[1, *library.encode(record["prompt"]).ids], ids]))  # noqa: RUF071
    path = write_records(tmp_path / "a.jsonl", [record])
    found = documents(tmp_path, path, tokenizer_path=tmp_path, **COMPLETION_ONLY)
    assert found == [masked(ids, [at >= start for at in range(len(ids))])]


def test_two_named_columns_are_joined_as_text_unless_use_sft_is_set(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}])
    named = {"train_data_columns": "[prompt,completion]"}
    assert documents(tmp_path, path, **named) == [[256, 97, 10, 98, 257]]
    assert documents(tmp_path, path, **named, use_sft=True) == [[256, 97, 98, 257]]


@pytest.mark.parametrize("name", ["a.jsonl", "structs.parquet"])
def test_a_conversation_comes_before_the_text_beside_it_if_it_is_asked_for(tmp_path, name):
    path = write_records(tmp_path / name, [{"text": "x", "prompt": "a", "completion": "b"}])
    assert documents(tmp_path, path) == [[256, 120, 257]]
    assert documents(tmp_path, path, **COMPLETION_ONLY) == [[256, -1, 98, 257]]


def test_in_a_mixture_only_the_conversations_depend_on_the_template(tmp_path, tokenizer):
    chat = write_records(tmp_path / "chat.jsonl", RECORDS[:1])
    files = f"{write(tmp_path / 'web.jsonl', DOCUMENTS)},3;{chat},1"
    summary(tmp_path, files, tokenizer_path=tokenizer)
    summary(tmp_path, files, tokenizer_path=tokenizer, **COMPLETION_ONLY)
    (tokenizer / "chat_template.jinja").write_text("Hello. " + tagged(PLAIN))
    found = rows(tmp_path, files, tokenizer_path=tokenizer, **COMPLETION_ONLY)
    assert len(list(tmp_path.glob("out/token_cache/shards/*/shard.json"))) == 4
    assert all(row["text"].startswith("Hello.") == (row["source"] == "chat") for row in found)
    assert all(min(row["targets"]) >= 0 for row in found if row["source"] == "web")


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": [{"from": "human", "value": "a"}]}, "objects with `role` and `content`"),
        ({"messages": [{"role": "user", "text": "a"}]}, "has no `content`"),
        ({"messages": "a"}, "objects with `role` and `content`"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "can't render .*: no such role"),
        ({"messages": MESSAGES, "tools": "[{"}, "`tools` holds broken JSON"),
        ({"messages": MESSAGES, "chat_template_kwargs": [1]}, "should be an object"),
    ],
)
def test_a_broken_conversation_is_located(tmp_path, tokenizer, record, expected):
    path = write_records(tmp_path / "a.jsonl", [RECORDS[0], record])
    assert re.search(f"line 2: .*{expected}", refusal(tmp_path, path, tokenizer_path=tokenizer))
    lines = summary(tmp_path, path, tokenizer_path=tokenizer, max_bad_documents=1)
    assert "1 document" in lines and "1 broken record" in lines


def test_what_is_missing_for_conversations_is_said(tmp_path, tokenizer):
    path, lenient = write_records(tmp_path / "a.jsonl", RECORDS[:1]), {"max_bad_documents": 9}
    assert "tokenizer_path has no chat template" in refusal(tmp_path, path, **lenient)
    (tokenizer / "chat_template.jinja").write_text("\n{% for %}")
    assert "broken in its line 2" in refusal(tmp_path, path, tokenizer_path=tokenizer, **lenient)
    text = write(tmp_path / "b.jsonl", DOCUMENTS)
    assert "sft_train_on_completion_only" in refusal(tmp_path, text, **COMPLETION_ONLY)
