"""Tokenising prompts. A prompt that is too long or unreadable is an error, and is never cut."""

from collections.abc import Sequence

import torch
from tokenizers import Tokenizer
from torch import Tensor

MAX_TOKENS = 64
MAX_CHARACTERS_IN_MESSAGE = 60
UNKNOWN_TOKEN = "[UNK]"


class PromptError(ValueError):
    """A prompt that the model cannot read. The message says how to fix it."""


def tokenise(tokenizer: Tokenizer, text: str) -> list[int]:
    """Return the token ids of a prompt.

    Raises:
        PromptError: It is empty, too long or not UTF-8, or it has an unknown token.
    """
    if not any(character.isalnum() for character in text):
        raise PromptError("The prompt is empty. Name an instrument, such as 'the hook'.")
    # Python decodes invalid bytes in a command line as surrogates.
    if any(0xD800 <= ord(character) <= 0xDFFF for character in text):
        raise PromptError("The prompt has bytes that are not UTF-8 text. Type it again.")

    encoding = tokenizer.encode(text)
    excerpt = text[:MAX_CHARACTERS_IN_MESSAGE]
    if excerpt != text:
        excerpt += "…"
    if len(encoding) > MAX_TOKENS:
        raise PromptError(
            f"The prompt '{excerpt}' has {len(encoding)} tokens, and the limit is {MAX_TOKENS}. "
            "Shorten it."
        )
    if UNKNOWN_TOKEN in encoding.tokens:
        start, stop = encoding.offsets[encoding.tokens.index(UNKNOWN_TOKEN)]
        raise PromptError(
            f"The text encoder cannot read '{text[start:stop]}' in the prompt '{excerpt}'. "
            "Reword it in English."
        )
    return list(encoding.ids)


def tokenise_batch(tokenizer: Tokenizer, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
    """Return the padded token ids, and a mask that is false for padding. Both are texts × L."""
    rows = [torch.tensor(tokenise(tokenizer, text)) for text in texts]
    token_ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    lengths = torch.tensor([len(row) for row in rows])
    token_mask = torch.arange(token_ids.shape[1]) < lengths[:, None]
    return token_ids, token_mask
