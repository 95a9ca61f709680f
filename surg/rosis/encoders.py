"""Where the encoders start from: pretrained files, known by their digests, or a tiny random one."""

import json
import string
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from tokenizers import BertWordPieceTokenizer, Tokenizer

from surg.digests import json_digest
from surg.errors import UserError, suggest
from surg.rosis.architecture import RANDOM, ModelSettings
from surg.rosis.model.blueprint import Blueprint, ClipBlueprint
from surg.rosis.model.network import Network
from surg.rosis.model.prompter import Prompter, build_network
from surg.rosis.model.text import MOST_TOKENS, PromptError, token_ids
from surg.settings import Source
from surg.training.weights import (
    WEIGHTS_FILE,
    fetch_pretrained,
    pretrained_file,
    pretrained_source,
)

CONFIG_FILE = "config.json"
SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
TINY: dict[str, Any] = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}


class TextEncoder(Source):
    """A BERT or a CLIP. The digest covers its weights, its config and its vocabulary."""

    files: tuple[str, str, str]  # in that order

    def path(self, place: int) -> Path:
        return pretrained_file(self.location, self.files[place])


def swin_source(model: ModelSettings) -> Source | None:
    if model.family == "tpsis" or model.weights == RANDOM:
        return None
    try:
        own = model.weights != "pretrained"
        return pretrained_source(model.weights if own else f"timm/{model.swin}")
    except UserError as error:
        check_swin(model.swin)
        raise UserError(f"model.weights: {error}") from error


def check_swin(name: str) -> None:
    import timm

    known = timm.list_models(module="swin_transformer", include_tags=True)
    if name not in known:
        raise UserError(f"model.swin: timm has no Swin '{name}'. {suggest(name, known)}")


def text_encoder_source(model: ModelSettings) -> TextEncoder | None:
    key, name = ("clip", model.clip) if model.family == "tpsis" else ("bert", model.bert)
    if name == RANDOM:
        return None
    try:
        if Path(name).expanduser().is_file():
            raise UserError(f"{name} is a file. Give the folder that also holds {CONFIG_FILE}.")
        found = json.loads(pretrained_file(name, CONFIG_FILE).read_bytes()).get("model_type", key)
        if found != key:
            raise UserError(f"'{name}' is a {found} model, not a {key} one.")
        files = (
            _weights_name(name),
            CONFIG_FILE,
            "vocab.txt" if key == "bert" else "tokenizer.json",
        )
        return TextEncoder(digest=_digest(name, files), location=name, files=files)
    except (UserError, json.JSONDecodeError) as error:
        raise UserError(f"model.{key}: {error}") from error


@lru_cache(maxsize=16)
def _weights_name(name: str) -> str:
    # Some repositories, older than safetensors, have PyTorch's format alone.
    try:
        pretrained_file(name)
    except UserError as error:
        try:
            return pretrained_file(name, "pytorch_model.bin").name
        except UserError:
            raise error from None
    return WEIGHTS_FILE


def _digest(name: str, files: Iterable[str]) -> str:
    return json_digest([pretrained_source(str(pretrained_file(name, f))).digest for f in files])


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


def check_texts(tokenizer: Tokenizer, texts: Mapping[str, Iterable[str]]) -> None:
    """`texts` are by whatever a message should name."""
    for owner, own in texts.items():
        for text in own:
            try:
                token_ids(tokenizer, text)
            except PromptError as error:
                raise UserError(f"{owner}: {error}") from error


def new_prompter(
    blueprint: Blueprint, swin: Source | None, encoder: TextEncoder | None, texts: Iterable[str]
) -> Prompter:
    """An untrained model, on the pretrained encoders if any are named."""
    tokenizer, is_clip = make_tokenizer(encoder, texts), isinstance(blueprint, ClipBlueprint)
    if encoder is None:
        config = _tiny_config(tokenizer.get_vocab_size(), blueprint)
    elif _digest(encoder.location, encoder.files) != encoder.digest:
        raise UserError(f"The files of '{encoder.location}' changed after this run was planned.")
    else:
        config = json.loads(encoder.path(1).read_bytes())
        config.pop("_name_or_path", None)
    network = build_network(replace(blueprint, config=config))
    if encoder is not None:
        _load_transformer(network.text_encoder, encoder)
        if is_clip:
            _load_transformer(network.image_encoder, encoder)
    if swin is not None:
        _load_swin(network, swin)
    return Prompter(network, tokenizer)


def _tiny_config(vocabulary_size: int, blueprint: Blueprint) -> dict[str, Any]:
    text = TINY | {"vocab_size": vocabulary_size, "max_position_embeddings": MOST_TOKENS}
    if isinstance(blueprint, ClipBlueprint):
        ends = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
        vision = TINY | {"num_hidden_layers": 3, "patch_size": 8, "image_size": 64}
        return {"text_config": text | ends, "vision_config": vision}
    return text | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def _load_transformer(module: Any, encoder: TextEncoder) -> None:
    from transformers.utils import logging

    # It would list the pretraining heads that it leaves out. What is missing is checked below.
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    loaded, report = type(module).from_pretrained(
        encoder.path(0).parent,
        config=module.config,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    wanted = module.state_dict()
    unfit = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    _refuse_missing(encoder, sorted(unfit & wanted.keys()))
    module.load_state_dict({name: loaded.state_dict()[name] for name in wanted})


def _load_swin(network: Network, source: Source) -> None:
    from timm.models.swin_transformer import checkpoint_filter_fn

    swin = network.image_encoder
    try:
        with warnings.catch_warnings(action="ignore"):  # about timm's own indexing
            weights = checkpoint_filter_fn(load_file(fetch_pretrained(source)), swin)
        _refuse_missing(source, swin.load_state_dict(weights, strict=False).missing_keys)
    except (RuntimeError, AttributeError, AssertionError, SafetensorError) as error:
        cause = str(error).rpartition("\n")[2].strip()  # torch lists every weight that differs
        raise UserError(
            f"model.weights: '{source.location}' is not for this Swin "
            f"({cause}). Set model.swin to match."
        ) from error


def _refuse_missing(source: Source, missing: list[str]) -> None:
    if missing:
        raise UserError(
            f"'{source.location}' lacks {len(missing)} of the encoder's weights, such as "
            f"{missing[0]}. Give the weights of the same architecture."
        )
