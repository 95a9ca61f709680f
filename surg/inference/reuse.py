"""Saves a packaged model from computing the same frames again, while a promotion scores it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from xxhash import xxh3_128, xxh3_128_hexdigest

from surg.data.store.frames import Pixels

MAX_KEPT_BYTES = 2**30  # of logits, and again of features

Encodings = dict[tuple[str, str], list[Tensor]]  # by the digests of an encoder and of a batch


def reuse_logits(segmenter: Any) -> None:
    """Keep each batch's logits for one more use, since a split is scored at two resolutions."""
    run_network = segmenter.run_network
    kept: dict[str, Tensor] = {}

    def run_once(images: Pixels) -> Tensor:
        digest = xxh3_128_hexdigest(images)
        if digest in kept:
            return kept.pop(digest)
        logits: Tensor = run_network(images)
        if len(kept) * logits.nbytes < MAX_KEPT_BYTES:
            kept[digest] = logits
        return logits

    segmenter.run_network = run_once


def reuse_encodings(segmenter: Any, kept: Encodings) -> None:
    """Make its frozen encoders share their maps with equal encoders, in other models too."""
    for module in segmenter.model.modules():
        if hasattr(module, "encode") and getattr(getattr(module, "spec", None), "frozen", False):
            module.encode = _encode_once(module, kept)


def _encode_once(encoder: Any, kept: Encodings) -> Callable[[Tensor], list[Tensor]]:
    encode = encoder.encode
    identity = xxh3_128(repr(encoder.spec).encode())
    for weights in encoder.state_dict().values():
        identity.update(weights.cpu().numpy().tobytes())

    def encode_once(images: Tensor) -> list[Tensor]:
        key = (identity.hexdigest(), xxh3_128_hexdigest(images.cpu().numpy().tobytes()))
        if key in kept:
            return [stored.to(images.device).float() for stored in kept[key]]
        maps: list[Tensor] = encode(images)
        if sum(stored.nbytes for batch in kept.values() for stored in batch) < MAX_KEPT_BYTES:
            kept[key] = [feature_map.half().cpu() for feature_map in maps]  # they are rounded so
        return maps

    return encode_once
