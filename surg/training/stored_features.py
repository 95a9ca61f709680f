"""A frozen encoder's features on disk, and an encoder that answers from them.

Each frame has one safetensors file, with its maps as float16 (height × width × channels). A file is
memory-mapped only while it is read, so memory does not grow with the number of frames.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import Tensor

from surg.data.store.frames import Rows
from surg.engine.user_code.importer import is_class_id
from surg.models.lookup import encoder_class
from surg.models.network import Encoder, EncoderSpec, with_fine_map
from surg.models.weights import save_weights

STORED_TYPE = torch.float16
GPU_BATCH_SIZE = 16


def frames_per_pass(device: torch.device) -> int:
    """Return how many frames to encode at once. On a CPU, one is a fifth faster than a batch."""
    return 1 if device.type == "cpu" else GPU_BATCH_SIZE


def bytes_per_frame(spec: EncoderSpec) -> int:
    """Return the size of one frame's stored features."""
    device = "cpu" if is_class_id(spec.family) else "meta"  # a user's code may need real values
    with torch.random.fork_rng([]), torch.device(device), torch.no_grad():
        maps = encoder_class(spec)(spec).eval().encode(torch.zeros(1, *spec.size, 3))
    return sum(feature_map.numel() for feature_map in maps) * STORED_TYPE.itemsize


def save_frame_features(path: Path, maps: Sequence[Tensor]) -> None:
    """Write one frame's maps, each of which is channels × height × width."""
    stored = [feature_map.permute(1, 2, 0).to(STORED_TYPE) for feature_map in maps]
    save_weights(path, {str(index): feature_map for index, feature_map in enumerate(stored)})


def load_features(paths: Sequence[Path]) -> list[Tensor]:
    """Return a batch of maps in the stored type, each batch × channels × height × width."""
    frames = [load_file(path) for path in paths]
    return [
        torch.stack([frame[str(index)] for frame in frames]).permute(0, 3, 1, 2)
        for index in range(len(frames[0]))
    ]


class FrozenEncoder(Encoder):
    """Stands for a frozen encoder in a model. It has no weights, and copies of the model share it.

    Tell it with `expect` which stored maps belong to a batch. For any other frames, such as
    composites, it runs the real encoder, which it loads only then.
    """

    def __init__(
        self, real_encoder: Callable[[], Encoder], stored_maps: Callable[[Rows], list[Tensor]]
    ) -> None:
        super().__init__(EncoderSpec(family="stored", frozen=True))
        self.stored_maps = stored_maps
        self._real_encoder = real_encoder
        self._expected: tuple[Tensor, int, list[Tensor]] | None = None

    def expect(self, images: Tensor, stored_maps: list[Tensor]) -> None:
        """Answer the next calls on this very tensor with these maps."""
        maps = [feature_map.to(images.device).float() for feature_map in stored_maps]
        # torch counts a tensor's edits in place, after which the maps would be stale.
        self._expected = (images, images._version, with_fine_map(images, maps))

    def forward(self, images: Tensor) -> list[Tensor]:
        if self._expected:
            expected_images, version, maps = self._expected
            if images is expected_images and images._version == version:
                return maps
        batches = images.split(frames_per_pass(images.device))
        with torch.no_grad():
            encoded = [self._real_encoder().encode(batch) for batch in batches]
        self.expect(images, [torch.cat(maps) for maps in zip(*encoded, strict=True)])
        return self.forward(images)  # the teacher will ask for the same frames

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def expect_rows(encoder: Encoder, images: Tensor, rows: Rows) -> None:
    """Tell a frozen encoder that these images are the dataset's frames in these rows."""
    if isinstance(encoder, FrozenEncoder):
        encoder.expect(images, encoder.stored_maps(rows))
