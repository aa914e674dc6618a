import json

import pytest
import sentencepiece
import tokenizers

from durax.convert.hf.tokenizer import write_tokenizer as export_tokenizer
from durax.convert.vocabulary import have_same_ids, old_pieces, tokens_of
from tests.data.corpora import DOCUMENTS, write_tokenizer
from tests.data.test_tokenizer import SINGLE_BYTES, tokenizer_at, write_ranks


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    write_tokenizer(folder / "bpe.json")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(DOCUMENTS),
        model_prefix=folder / "pieces",
        model_type="bpe",
        vocab_size=360,
        byte_fallback=True,
        minloglevel=2,
    )
    ranks = write_ranks(folder / "ranks.tiktoken", [*SINGLE_BYTES[::-1], b"ro", b"ws", b"rows"])
    return {
        "bpe": tokenizer_at(folder / "bpe.json"),
        "pieces": tokenizer_at(folder / "pieces.model"),
        "tiktoken": tokenizer_at(ranks, tiktoken_family="llama3"),
        "bytes": tokenizer_at("bytes"),
    }


def test_between_any_two_kinds_the_pieces_spell_the_token(kinds):
    for old in kinds.values():
        before = tokens_of(old)
        texts = {token.content for token in before if not token.is_special}
        assert (
            b"".join(before[id_].content for id_ in old.encode("x 日 ☃")).strip()
            == "x 日 ☃".encode()
        )
        for new in kinds.values():
            pieces = old_pieces(old, new)
            assert have_same_ids(old, new) == (old is new)
            assert (pieces[new.bos_id], pieces[new.eos_id]) == ([old.bos_id], [old.eos_id])
            for token, ids in zip(tokens_of(new), pieces, strict=True):
                if not token.is_special:
                    assert b"".join(before[id_].content for id_ in ids) == token.content
                    assert (len(ids) == 1) == (token.content in texts)


def test_a_letter_starts_from_the_letter_and_not_from_its_byte(kinds):
    library, itself = kinds["pieces"].backend, old_pieces(kinds["pieces"], kinds["pieces"])
    assert old_pieces(kinds["pieces"], kinds["bytes"])[ord("o")] == [library.piece_to_id("o")]
    assert itself == [[id_] for id_ in range(360)]


@pytest.mark.slow
def test_an_exported_tokenizer_has_the_same_ids(kinds, tmp_path_factory):
    pytest.importorskip("transformers")
    for tokenizer in kinds.values():
        folder = tmp_path_factory.mktemp("export")
        export_tokenizer(folder, tokenizer, True, 32, {}, tokenizer.vocab_size)
        assert have_same_ids(tokenizer, tokenizer_at(folder))


def test_special_tokens_may_be_added_but_not_moved(kinds, tmp_path):
    def saved(library):
        library.save(str(tmp_path / "tokenizer.json"))
        return tokenizer_at(tmp_path)

    text = kinds["bpe"].backend.to_str()
    library = tokenizers.Tokenizer.from_str(text)
    library.add_special_tokens(["<|tool|>"])
    assert have_same_ids(kinds["bpe"], saved(library))
    assert old_pieces(kinds["bpe"], saved(library))[300] == kinds["bpe"].encode("<|tool|>")

    swapped = json.loads(text)
    swapped["model"]["vocab"] |= {"<s>": 0, "</s>": 1}
    moved = saved(tokenizers.Tokenizer.from_str(json.dumps(swapped)))
    assert not have_same_ids(kinds["bpe"], moved)
    assert old_pieces(kinds["bpe"], moved)[:3] == [[1], [0], [2]]
