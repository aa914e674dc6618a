"""Any of our tokenizers as the tokenizer.json that AutoTokenizer loads."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from durax.convert.hf import side_files
from durax.convert.hf.folder import TOKENIZER, write_json
from durax.data import tiktoken_families
from durax.data.tokenizer import (
    HuggingFaceTokenizer,
    SentencePieceTokenizer,
    TiktokenTokenizer,
    Tokenizer,
)

logger = logging.getLogger(__name__)

# These choose a class, or would overrule what tokenizer.json says. All other settings pass on.
_DROPPED_SETTINGS = """
    tokenizer_class backend auto_map processor_class added_tokens_decoder add_bos_token
    add_eos_token add_prefix_space legacy from_slow is_local local_files_only name_or_path
    vocab_file merges_file tokenizer_file special_tokens_map_file sp_model_kwargs extra_ids
""".split()
_SAMPLE = " Two  spaces,\ta tab:\n\n    it's 12345.6 naïve café — 東京 🙂 don't "


def write_tokenizer(
    folder: Path,
    tokenizer: Tokenizer,
    add_bos: bool,
    max_length: int,
    published: side_files.Files | None = None,
    vocab_size: int = 0,
) -> int:
    """Returns how many ids it has. `published` may name more tokens, up to `vocab_size`."""
    published = {**tokenizer.files, **(published or {})}
    converted = _convert(tokenizer)
    _add_published_tokens(converted, published, vocab_size)
    if converted.encode(_SAMPLE, add_special_tokens=False).ids != tokenizer.encode(_SAMPLE):
        logger.warning("The exported tokenizer splits some text otherwise than the original does")
    ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    special = {role: converted.id_to_token(id_) for role, id_ in ids.items() if id_ is not None}
    converted.add_special_tokens(list(special.values()))
    # A prompt starts as a training document did, and isn't ended.
    converted.post_processor = processors.ByteLevel(trim_offsets=False)
    if add_bos and tokenizer.bos_id is not None:
        bos = {"id": "bos", "ids": [tokenizer.bos_id], "tokens": [special["bos_token"]]}
        converted.post_processor = processors.TemplateProcessing(
            single="bos $A", pair="bos $A bos:1 $B:1", special_tokens=[bos]
        )
    converted.save(str(folder / TOKENIZER))

    for name, content in side_files.templates(published).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    settings = {
        # The one class that takes tokenizer.json as it is, in transformers 4 and 5.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "pad_token": special.get("eos_token"),
        **dict.fromkeys(("bos_token", "eos_token", "unk_token")),
        **_published_settings(published, converted),
        **special,
    }
    # The published limit holds for as long as the model keeps its published context.
    if "model_max_length" not in settings or side_files.context_length(published) != max_length:
        settings["model_max_length"] = max_length
    write_json(folder / side_files.TOKENIZER_SETTINGS, settings)
    return max(tokenizer.vocab_size, converted.get_vocab_size())


def _add_published_tokens(
    converted: tokenizers.Tokenizer, files: side_files.Files, vocab_size: int
) -> None:
    """Some models list their chat tokens only beside the vocabulary."""
    listed = side_files.settings(files, side_files.ADDED_TOKENS).items()
    tokens = {id_: {"content": text} for text, id_ in listed}
    described = side_files.settings(files, side_files.TOKENIZER_SETTINGS)
    tokens |= {int(id_): t for id_, t in (described.get("added_tokens_decoder") or {}).items()}
    for id_, token in sorted(tokens.items()):
        if id_ == converted.get_vocab_size() < vocab_size:
            options = {key: value for key, value in token.items() if key != "__type"}
            converted.add_tokens([tokenizers.AddedToken(**options)])


def _published_settings(files: side_files.Files, converted: tokenizers.Tokenizer) -> dict[str, Any]:
    def spelling(token: Any) -> Any:
        return token["content"] if isinstance(token, dict) else token

    kept = {}
    for name in (side_files.SPECIAL_TOKENS, side_files.TOKENIZER_SETTINGS):
        for key, value in side_files.settings(files, name).items():
            if key in _DROPPED_SETTINGS or value is None:
                continue
            if key.endswith("_special_tokens") and isinstance(value, list):
                # transformers would give any other a new id, for which the model has no row.
                value = [t for t in map(spelling, value) if converted.token_to_id(t) is not None]
            kept[key] = spelling(value) if key.endswith("_token") else value
    return kept


def warn_if_overruled(model_type: str, tokenizer: Tokenizer) -> None:
    """transformers lets the model's type, not its files, choose a Qwen2 model's tokenizer."""
    is_qwens = b"Qwen2Tokenizer" in tokenizer.files.get(side_files.TOKENIZER_SETTINGS, b"")
    if model_type == "qwen2" and not is_qwens:
        logger.warning(
            "For a Qwen2 model, AutoTokenizer splits text as Qwen's tokenizer does. "
            "If yours is another, load it with PreTrainedTokenizerFast.from_pretrained."
        )


def _convert(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    match tokenizer:
        case HuggingFaceTokenizer():
            return tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        case SentencePieceTokenizer():
            return _from_sentencepiece(tokenizer.backend.serialized_model_proto())
        case TiktokenTokenizer(ranks=ranks):
            return _from_ranks(ranks, tokenizer, tiktoken_families.family(len(ranks)).pattern)
        case _:
            return _from_ranks({bytes([byte]): byte for byte in range(256)}, tokenizer, None)


def _from_ranks(
    ranks: Mapping[bytes, int], tokenizer: Tokenizer, word_pattern: str | None
) -> tokenizers.Tokenizer:
    # ByteLevel spells a visible byte as itself, and the others as the characters from 256 on.
    alphabet = sorted(map(ord, pre_tokenizers.ByteLevel.alphabet()))
    hidden = sorted(set(range(256)) - set(alphabet))
    spelling = dict(zip(hidden, alphabet[-len(hidden) :], strict=True))
    vocab = {token.decode("latin-1").translate(spelling): rank for token, rank in ranks.items()}

    names = {tokenizer.bos_id: "<|bos|>", tokenizer.eos_id: "<|eos|>"}
    unranked = sorted(set(range(tokenizer.vocab_size)) - set(ranks.values()))
    special = {names.get(id_, f"<|reserved_{id_}|>"): id_ for id_ in unranked}
    converted = tokenizers.Tokenizer(
        # tiktoken takes a word that is a token whole, whether or not merges lead to it.
        models.BPE(vocab | special, _merges(vocab), ignore_merges=word_pattern is not None)
    )
    converted.add_special_tokens(list(special))
    words = [pre_tokenizers.Split(Regex(word_pattern), "isolated")] if word_pattern else []
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    converted.pre_tokenizer = pre_tokenizers.Sequence([*words, letters])
    converted.decoder = decoders.ByteLevel()
    return converted


def _merges(priorities: Mapping[str, float]) -> list[tuple[str, str]]:
    """Every pair of tokens that makes a token, in the order of what it makes."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(priorities, key=priorities.__getitem__)
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in priorities and token[cut:] in priorities
    ]


def _from_sentencepiece(content: bytes) -> tokenizers.Tokenizer:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(content)
    trainer, rules, kinds = proto.trainer_spec, proto.normalizer_spec, ModelProto.SentencePiece

    def pieces(*wanted: int) -> dict[str, float]:
        return {piece.piece: -piece.score for piece in proto.pieces if piece.type in wanted}

    vocab = {piece.piece: id_ for id_, piece in enumerate(proto.pieces)}
    [unknown] = pieces(kinds.UNKNOWN)
    model: models.Model
    if trainer.model_type == trainer.BPE:
        merges = _merges(pieces(kinds.NORMAL))
        model = models.BPE(
            vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback
        )
    else:
        scores = [(piece.piece, piece.score) for piece in proto.pieces]
        model = models.Unigram(scores, vocab[unknown], trainer.byte_fallback)
    converted = tokenizers.Tokenizer(model)

    steps: list[normalizers.Normalizer] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    steps.append(normalizers.Replace(" ", "▁"))
    symbols = list(pieces(kinds.USER_DEFINED))
    if rules.add_dummy_prefix and symbols:
        # Text is cut at these symbols first, and a normalizer would prefix every part.
        converted.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    elif rules.add_dummy_prefix:
        steps.append(normalizers.Prepend("▁"))
    converted.normalizer = normalizers.Sequence(steps)
    converted.add_tokens([tokenizers.AddedToken(symbol, normalized=True) for symbol in symbols])
    converted.add_special_tokens(list(pieces(kinds.UNKNOWN, kinds.CONTROL)))

    undo = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    converted.decoder = decoders.Sequence([*undo, decoders.Strip(" ", int(rules.add_dummy_prefix))])
    return converted
