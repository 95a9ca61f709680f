"""From prompts to tokens. Nothing is ever cut off or dropped."""

from collections.abc import Sequence

import torch
from tokenizers import Tokenizer
from torch import Tensor

MOST_TOKENS = 64
MOST_CHARACTERS_SHOWN = 60
UNKNOWN = "[UNK]"


class PromptError(ValueError):
    """A prompt that the model cannot read. The message says how to mend it."""


def token_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    if not any(character.isalnum() for character in text):
        raise PromptError("The prompt is empty. Name an instrument, such as 'the hook'.")
    if any(0xD800 <= ord(character) <= 0xDFFF for character in text):
        raise PromptError("The prompt has bytes that are not UTF-8 text. Type it again.")
    encoding = tokenizer.encode(text)
    shown = text[:MOST_CHARACTERS_SHOWN] + "…" * (len(text) > MOST_CHARACTERS_SHOWN)
    if len(encoding) > MOST_TOKENS:
        raise PromptError(
            f"The prompt '{shown}' has {len(encoding)} tokens, and the limit is {MOST_TOKENS}. "
            "Shorten it."
        )
    if UNKNOWN in encoding.tokens:
        start, stop = encoding.offsets[encoding.tokens.index(UNKNOWN)]
        raise PromptError(
            f"The text encoder cannot read '{text[start:stop]}' in the prompt '{shown}'. "
            "Reword it in English."
        )
    return list(encoding.ids)


def tokenise(tokenizer: Tokenizer, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
    """Texts × length: the tokens, and which of them are real rather than padding."""
    rows = [torch.tensor(token_ids(tokenizer, text)) for text in texts]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    lengths = torch.tensor([len(row) for row in rows])
    return tokens, torch.arange(tokens.shape[1]) < lengths[:, None]
