"""Exports a model's bundle as ONNX, and checks it against PyTorch."""

import json
import logging
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from surg.cores import usable_cores
from surg.errors import StoppedError, UserError
from surg.inference.bundle import open_bundle, read_bundle_metadata
from surg.models.postprocess import SUPPRESSED

OPSET = 18
METADATA_KEYS = ("notice", "classes", "colours", "channels", "size", "preprocessing")
CHECKED_BATCH_SIZES = (1, 3)  # both differ from the size that the graph is traced with
LOGIT_TOLERANCE = 1e-3  # as a share of the largest logit
MIN_AGREEMENT = 99.9  # percent of pixels; rounding can flip a tie


@dataclass(frozen=True)
class OnnxExport:
    """The result of `surg export`."""

    path: str
    size: tuple[int, int]  # of the input, as height and width
    agreement: float  # the percentage of labels that equal PyTorch's
    largest_difference: float  # between its logits and PyTorch's


def _postprocessor(segmenter: Any) -> Any:
    """Return the segmenter's post-processing. Models from release 0.1.0 have none."""
    return getattr(segmenter, "postprocess", nn.Identity())


class _LabellingModel(nn.Module):
    """The network, followed by post-processing, upsampling and the argmax."""

    class_ids: Tensor

    def __init__(self, segmenter: Any) -> None:
        super().__init__()
        self.model = segmenter.model
        self.postprocess = _postprocessor(segmenter)
        self.size = segmenter.size
        self.register_buffer("class_ids", torch.tensor(segmenter.class_ids))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Map images (B × H × W × 3) to labels (B × H × W) and coarse logits (B × C × h × w)."""
        logits = self.postprocess(self.model(images.float()).coarse_logits)
        upsampled = F.interpolate(logits, self.size, mode="bilinear", align_corners=False)
        labels = self.class_ids[upsampled.argmax(1)].to(torch.uint8)
        return labels, logits


def export_onnx(bundle: Path, out: Path) -> OnnxExport:
    """Write the model to `out` as ONNX, but only if ONNX Runtime reproduces its results."""
    if out.suffix != ".onnx" or out.is_dir():
        raise UserError(f"--out must name a file that ends in .onnx, and {out} does not.")
    metadata = read_bundle_metadata(bundle)
    if "channels" not in metadata:
        raise UserError("A text-prompted model cannot be exported. Serve it with MLflow instead.")
    graph = _trace(open_bundle(bundle, torch.device("cpu")))
    for name in METADATA_KEYS:
        graph.metadata_props.add(key=name, value=json.dumps(metadata[name]))
    graph.metadata_props.add(key="postprocess", value=json.dumps(metadata.get("postprocess", {})))
    content = graph.SerializeToString()
    reference = open_bundle(bundle, torch.device("cpu"))
    agreement, difference = check_against_pytorch(content, reference)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from error
    return OnnxExport(str(out), reference.size, agreement, difference)


def _trace(segmenter: Any) -> Any:
    """Return the segmenter's network as an ONNX ModelProto, with a dynamic batch size."""
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # about torch's own internals
        program = torch.onnx.export(
            _LabellingModel(segmenter).eval(),
            (torch.zeros(2, *segmenter.size, 3, dtype=torch.uint8),),
            input_names=["images"],
            output_names=["labels", "logits"],
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    graph = program.model_proto
    for node in graph.graph.node:  # they hold stack traces, with this machine's paths
        node.ClearField("metadata_props")
    return graph


def check_against_pytorch(content: bytes, segmenter: Any) -> tuple[float, float]:
    """Run a serialised ONNX model and the segmenter on the same random images.

    Return the percentage of equal labels, and the largest difference between logits.

    Raises:
        StoppedError: They differ by more than rounding explains.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    agreement = 100.0
    difference = 0.0
    largest_logit = 1.0
    for batch_size in CHECKED_BATCH_SIZES:
        images = _random_images(batch_size, segmenter.size)
        labels, logits = session.run(None, {"images": np.ascontiguousarray(images)})
        with torch.no_grad():
            raw_logits = segmenter.model(torch.from_numpy(images)).coarse_logits
        expected_logits = _postprocessor(segmenter)(raw_logits).numpy()
        is_equal = labels == segmenter.segment(images)
        agreement = min(agreement, 100 * float(is_equal.mean()))
        # Rounding can move a component's edge by a cell. The labels' agreement limits that.
        is_comparable = _is_suppressed(logits) == _is_suppressed(expected_logits)
        differences = np.abs(logits - expected_logits)[is_comparable]
        # Unlike `max`, np.maximum keeps a NaN, which then fails the check.
        difference = float(np.maximum(difference, differences.max()))
        largest_logit = max(largest_logit, float(raw_logits.abs().max()))
    logits_match = difference <= LOGIT_TOLERANCE * largest_logit
    if agreement < MIN_AGREEMENT or not logits_match:
        raise StoppedError(
            f"Under ONNX Runtime, {agreement:.2f}% of the labels equal PyTorch's, and logits "
            f"differ by {difference:.1e}. Nothing was written. Serve the model with MLflow instead."
        )
    return agreement, difference


def _is_suppressed(logits: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Return which logits (batch × channels × height × width) post-processing has replaced."""
    return np.isclose(logits, logits[:, :1] - SUPPRESSED, atol=1e-4)


def _random_images(count: int, size: tuple[int, int]) -> NDArray[np.uint8]:
    """Return images of randomly coloured blocks, as count × H × W × 3."""
    generator = torch.Generator().manual_seed(count)
    blocks = torch.rand(count, 3, 6, 10, generator=generator)
    images = (255 * F.interpolate(blocks, size)).byte()  # count × 3 × H × W
    return images.permute(0, 2, 3, 1).numpy()
