"""Tokenizers: a pretrained encoder's own, or one made for an untrained encoder."""

import string
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from tokenizers import BertWordPieceTokenizer, Tokenizer

from surg.rosis.encoders import TextEncoder

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def make_tokenizer(encoder: TextEncoder | None, texts: Iterable[str]) -> Tokenizer:
    """An untrained encoder knows the words of `texts`, and spells out all others."""
    if encoder is not None:
        return _pretrained_tokenizer(encoder.path(2), encoder.digest)
    splitter = _word_pieces(SPECIAL_TOKENS, lowercase=True)
    normalised = splitter.normalizer.normalize_str(" ".join(texts))
    words = {word for word, _ in splitter.pre_tokenizer.pre_tokenize_str(normalised)}
    letters = set(string.ascii_lowercase + string.digits + string.punctuation)
    pieces = sorted(words | letters | {f"##{letter}" for letter in letters})
    return _word_pieces([*SPECIAL_TOKENS, *pieces], lowercase=True)


def _word_pieces(pieces: Iterable[str], *, lowercase: bool) -> Tokenizer:
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    return Tokenizer.from_str(BertWordPieceTokenizer(vocabulary, lowercase=lowercase).to_str())


@lru_cache(maxsize=4)
def _pretrained_tokenizer(path: Path, digest: str) -> Tokenizer:
    if path.suffix == ".txt":
        pieces = path.read_text("utf-8").removesuffix("\n").split("\n")
        return _word_pieces(pieces, lowercase="The" not in pieces)
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
