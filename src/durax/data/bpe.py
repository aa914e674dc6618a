"""Trains a byte-level BPE tokenizer, as a folder that Durax and transformers read alike."""

import json
from collections.abc import Iterable

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from durax.data.tokenizer import HuggingFaceTokenizer, Tokenizer

# Many corpora end their documents with GPT-2's spelling, which then does end them.
_BOS, _EOS = "<|startoftext|>", "<|endoftext|>"
_SPECIAL_TOKENS = [_BOS, _EOS, "<|im_start|>", "<|im_end|>"]
SMALLEST_VOCABULARY = 256 + len(_SPECIAL_TOKENS)
# No token crosses these cuts. They are GPT-4's, but for accents and vowel signs, which stay with
# their letters. Merging takes quadratic time in a word, so there is a limit to its length.
_WORDS = (
    r"'(?i:s|t|re|ve|m|ll|d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]{1,128}|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{M}\p{N}]{1,128}[\r\n]{0,128}|\s{0,128}[\r\n]|\s{1,128}(?!\S)|\s{1,128}"
)
# ChatML, with the tags that mark what the assistant learns to say.
_CHAT_TEMPLATE = """\
{%- macro body(message) %}
    {%- if message.content is defined and message.content is not string %}
        {{- raise_exception('the content of a message should be text') }}
    {%- endif %}
    {{- message.content }}
    {%- if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}
    {{- '<|im_end|>' }}
{%- endmacro %}
{{- bos_token }}
{%- if tools %}{{ '<|im_start|>tools\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.role == 'assistant' %}
        {%- generation %}{{ body(message) }}{% endgeneration %}
    {%- else %}
        {{- body(message) }}
    {%- endif %}
    {{- '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}
"""


def train_bpe(texts: Iterable[str], vocab_size: int, add_bos: bool) -> Tokenizer:
    """It has fewer tokens if the texts give no more. Its `files` are the folder's."""
    library = tokenizers.Tokenizer(models.BPE())
    words = pre_tokenizers.Split(tokenizers.Regex(_WORDS), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    library.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    library.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=_SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    library.train_from_iterator(texts, trainer)
    if add_bos:  # a prompt starts as a training document does, and isn't ended
        library.post_processor = processors.TemplateProcessing(
            f"{_BOS} $A", f"{_BOS} $A {_BOS}:1 $B:1", [(_BOS, library.token_to_id(_BOS))]
        )
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # it takes tokenizer.json as it is
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "bos_token": _BOS,
        "eos_token": _EOS,
        "pad_token": _EOS,
    }
    files = {
        "tokenizer.json": library.to_str(pretty=True),
        "tokenizer_config.json": json.dumps(settings, indent=2),
        "chat_template.jinja": _CHAT_TEMPLATE,
    }
    return HuggingFaceTokenizer({name: content.encode() for name, content in files.items()})
