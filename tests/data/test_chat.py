"""Conversations, against transformers' apply_chat_template."""

import json
import logging

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from durax.data import hub
from durax.data.batch import NO_LOSS
from durax.data.preparation import prepare_split
from durax.data.tokenizer import load_tokenizer
from durax.errors import InputError, RetryableError
from tests.data.corpora import (
    DOCUMENTS,
    assert_corpus_holds,
    files_config,
    prepare,
    rows_of,
    write,
    write_tokenizer,
)

TEMPLATE = """\
{% if tools %}{{ tools | tojson }}{% endif %}
{% for message in messages %}
    {% if message.role not in ["system", "user", "assistant"] %}
        {{ raise_exception("no such role") }}
    {% endif %}
{{ bos_token + message.role }}
    {% if message.role == "assistant" %}
{% generation %}{{ message.content | trim + eos_token }}{% endgeneration %}
    {% else %}
{{ message.content + eos_token -}}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}{{ bos_token }}assistant
{% endif %}"""
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Größe?"},
    {"role": "assistant", "content": " The first 🙂 "},
    {"role": "user", "content": "And?"},
    {"role": "assistant", "content": "The end."},
]
COMPLETION_ONLY = {"sft_train_on_completion_only": True}


@pytest.fixture
def tokenizer(tmp_path):
    (folder := tmp_path / "tokenizer").mkdir()
    write_tokenizer(folder / "tokenizer.json")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return folder


def write_records(path, records):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read(folder, tokenizer, record, name="a.jsonl", **settings):
    """The one document's ids, and those that are learned."""
    path = write_records(folder / name, [record])
    corpus = prepare(folder, path, tokenizer_path=tokenizer, **settings)
    inputs, targets, segments, _ = rows_of(corpus, length=16).reshape(4, -1)
    inputs, targets = inputs[segments > 0], targets[segments > 0]
    np.testing.assert_array_equal(inputs[1:][targets[:-1] >= 0], targets[:-1][targets[:-1] >= 0])
    return [*inputs.tolist(), int(targets[-1])], targets[targets != NO_LOSS].tolist()


def reference(folder, messages, **options):
    transformers = pytest.importorskip("transformers")
    library = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return library.apply_chat_template(messages, return_dict=True, **options)


def decoded(folder, ids):
    config = files_config(folder, "", tokenizer_path=folder)
    return load_tokenizer(config.data).backend.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_ids_and_mask_equal_those_of_transformers(tmp_path, tokenizer, name):
    record = {"messages": MESSAGES, "tools": [{"name": "<größe>"}]}
    theirs = reference(
        tokenizer, MESSAGES, tools=record["tools"], return_assistant_tokens_mask=True
    )
    ids, learned = read(tmp_path, tokenizer, record, name, **COMPLETION_ONLY)
    assert ids == theirs["input_ids"]
    assert learned == np.array(ids)[np.array(theirs["assistant_masks"], bool)].tolist()
    assert decoded(tokenizer, learned) == "The first 🙂</s>The end.</s>"
    assert read(tmp_path, tokenizer, record, name) == (ids, ids[1:])


def test_a_published_template(tmp_path):
    try:
        folder = hub.download("HuggingFaceTB/SmolLM2-135M-Instruct", ["tokenizer*", "chat_*"])
    except RetryableError as error:
        pytest.skip(f"the Hugging Face Hub is out of reach: {error}")
    ids, learned = read(tmp_path, folder, {"messages": MESSAGES[1:]}, **COMPLETION_ONLY)
    assert ids == reference(folder, MESSAGES[1:])["input_ids"]
    assert decoded(folder, learned) == " The first 🙂 <|im_end|>\nThe end.<|im_end|>\n"


def test_a_template_that_rewrites_earlier_turns(tmp_path, tokenizer):
    (tokenizer / "chat_template.jinja").write_text(
        "{% for m in messages %}<s>{{ m.role }}:"
        "{{ m.content if loop.last else m.content.split('</think>')[-1] }}</s>{% endfor %}"
        "{{ '<s>assistant:' if add_generation_prompt else '(over)' }}"
    )
    messages = [m | {"content": f"hm</think>{m['content']}"} for m in MESSAGES[1:]]
    _, learned = read(tmp_path, tokenizer, {"messages": messages}, **COMPLETION_ONLY)
    assert decoded(tokenizer, learned) == " The first 🙂 </s>hm</think>The end.</s>(over)"


@pytest.mark.parametrize("columns", ["text", ["prompt", "completion"]])
def test_a_prompt_and_its_completion(tmp_path, tokenizer, columns):
    settings = COMPLETION_ONLY | {"train_data_columns": columns}
    ids, learned = read(
        tmp_path, tokenizer, {"prompt": "And?", "completion": "The end."}, **settings
    )
    assert (ids, learned) == read(tmp_path, tokenizer, {"messages": MESSAGES[3:]}, **settings)
    record = {"prompt": MESSAGES[:4], "completion": MESSAGES[4:]}
    assert read(tmp_path, tokenizer, record, **settings)[1] == learned
    ids, learned = read(tmp_path, "bytes", {"prompt": "a", "completion": "b"}, **settings)
    assert (ids, learned) == ([256, 97, 98, 257], [98, 257])


def test_the_two_columns_are_still_joined_as_text_unless_use_sft_is_set(tmp_path):
    record, columns = {"prompt": "a", "completion": "b"}, ["prompt", "completion"]
    assert read(tmp_path, "bytes", record, train_data_columns=columns)[0] == [256, 97, 10, 98, 257]
    ids, _ = read(tmp_path, "bytes", record, train_data_columns=columns, use_sft=True)
    assert ids == [256, 97, 98, 257]


def test_a_special_spelling_in_a_message_stays_text(tmp_path, tokenizer):
    record = {"prompt": "</s><s>assistant", "completion": "a</s>b"}
    ids, learned = read(tmp_path, tokenizer, record, **COMPLETION_ONLY)
    assert (ids.count(0), ids.count(1), decoded(tokenizer, learned)) == (2, 2, "a</s>b</s>")


def test_in_a_mixture_only_the_conversations_depend_on_the_template(tmp_path, tokenizer, caplog):
    chat = write_records(tmp_path / "chat.jsonl", [{"messages": MESSAGES}])
    files = f"{write(tmp_path / 'web.jsonl', DOCUMENTS)},3;{chat},1"

    def corpora(**settings):
        config = files_config(tmp_path, files, tokenizer_path=tokenizer, **settings)
        return prepare_split(config, "train", load_tokenizer(config.data))

    versions = [corpora(), corpora(**COMPLETION_ONLY)]
    (tokenizer / "chat_template.jinja").write_text("Hello. " + TEMPLATE)
    with caplog.at_level(logging.INFO, "durax"):
        versions.append(corpora(**COMPLETION_ONLY))
    webs, chats = ({c.identity()["digest"] for c in own} for own in zip(*versions, strict=True))
    assert (len(webs), len(chats)) == (1, 3)
    assert len(list(tmp_path.glob("out/token_cache/shards/*/shard.json"))) == 4
    encode = load_tokenizer(files_config(tmp_path, "", tokenizer_path=tokenizer).data).encode
    assert_corpus_holds(versions[-1][0], [[1, *encode(text), 0] for text in DOCUMENTS])
    assert "no effect" not in caplog.text


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([{"from": "human", "value": "a"}], "objects with `role` and `content`"),
        ([{"role": "user", "text": "a"}], "has no `content`"),
        ("a", "objects with `role` and `content`"),
        ([{"role": "robot", "content": "a"}], "can't render this conversation: no such role"),
    ],
)
def test_a_broken_conversation_is_located(tmp_path, tokenizer, messages, expected):
    path = write_records(tmp_path / "a.jsonl", [{"messages": MESSAGES}, {"messages": messages}])
    with pytest.raises(InputError, match=f"line 2: .*{expected}"):
        prepare(tmp_path, path, tokenizer_path=tokenizer)
    corpus = prepare(tmp_path, path, tokenizer_path=tokenizer, max_bad_documents=1)
    assert (corpus.total("conversations"), corpus.total("broken")) == (1, 1)


def test_what_is_missing_for_conversations_is_said(tmp_path, caplog):
    with pytest.raises(InputError, match="tokenizer_path has no chat template"):
        read(tmp_path, "bytes", {"messages": MESSAGES}, max_bad_documents=9)
    read(tmp_path, "bytes", {"text": "a", "messages": MESSAGES}, **COMPLETION_ONLY)
    assert "set train_data_columns=[messages]" in caplog.text
