"""Building the tokenizer: a pretrained encoder's own, or a new one for a random encoder."""

import string
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from tokenizers import BertWordPieceTokenizer, Tokenizer

from surg.rosis.encoders import TextEncoderFiles

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def build_tokenizer(encoder: TextEncoderFiles | None, texts: Iterable[str]) -> Tokenizer:
    """Return the pretrained encoder's tokenizer or, without one, a tokenizer made for `texts`.

    The latter has a token for each word of `texts`, and splits other words into characters.
    """
    if encoder is not None:
        return _load_tokenizer(encoder.vocabulary_path(), encoder.digest)
    splitter = _word_piece_tokenizer(SPECIAL_TOKENS, lowercase=True)
    normalised = splitter.normalizer.normalize_str(" ".join(texts))
    words = {word for word, _ in splitter.pre_tokenizer.pre_tokenize_str(normalised)}
    characters = set(string.ascii_lowercase + string.digits + string.punctuation)
    continuations = {f"##{character}" for character in characters}
    pieces = sorted(words | characters | continuations)
    return _word_piece_tokenizer([*SPECIAL_TOKENS, *pieces], lowercase=True)


def _word_piece_tokenizer(pieces: Iterable[str], *, lowercase: bool) -> Tokenizer:
    vocabulary = {piece: token_id for token_id, piece in enumerate(pieces)}
    return Tokenizer.from_str(BertWordPieceTokenizer(vocabulary, lowercase=lowercase).to_str())


@lru_cache(maxsize=4)
def _load_tokenizer(path: Path, digest: str) -> Tokenizer:
    """Load a `vocab.txt` or a `tokenizer.json`. With `digest`, a changed file misses the cache."""
    if path.suffix == ".txt":
        pieces = path.read_text("utf-8").removesuffix("\n").split("\n")
        cased = "The" in pieces
        return _word_piece_tokenizer(pieces, lowercase=not cased)
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
