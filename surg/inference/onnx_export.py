"""A packaged class-incremental model as ONNX."""

import json
import logging
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surg.errors import StoppedError, UserError
from surg.inference.bundle import open_bundle, read_bundle_metadata

OPSET = 18
DESCRIBED = ("notice", "classes", "colours", "channels", "size", "preprocessing")
CHECKED_BATCHES = (1, 3)  # neither is the batch that the graph is traced with
LOGIT_TOLERANCE = 1e-3  # as a share of the largest logit
LEAST_AGREEMENT = 99.9  # percent of pixels; rounding can flip a tie


@dataclass(frozen=True)
class Exported:
    path: str
    size: tuple[int, int]
    agreement: float
    largest_difference: float


class _Graph(nn.Module):
    class_ids: Tensor

    def __init__(self, segmenter: Any) -> None:
        super().__init__()
        self.model, self.size = segmenter.model, segmenter.size
        self.register_buffer("class_ids", torch.tensor(segmenter.class_ids))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(images.float()).coarse_logits
        enlarged = F.interpolate(logits, self.size, mode="bilinear", align_corners=False)
        return self.class_ids[enlarged.argmax(1)].to(torch.uint8), logits


def export_onnx(bundle: Path, out: Path) -> Exported:
    """Nothing is written unless ONNX Runtime gives what the promoted model gives."""
    if out.suffix != ".onnx" or out.is_dir():
        raise UserError(f"--out must name a file that ends in .onnx, and {out} is none.")
    facts = read_bundle_metadata(bundle)
    if "channels" not in facts:
        raise UserError(
            "Only class-incremental models can be exported. Serve this one with MLflow instead."
        )
    graph = _trace(open_bundle(bundle, torch.device("cpu")))
    for name in DESCRIBED:
        graph.metadata_props.add(key=name, value=json.dumps(facts[name]))
    content = graph.SerializeToString()
    reference = open_bundle(bundle, torch.device("cpu"))
    agreement, difference = check_against(content, reference)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from error
    return Exported(str(out), reference.size, agreement, difference)


def _trace(segmenter: Any) -> Any:
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # about torch's own internals
        program = torch.onnx.export(
            _Graph(segmenter).eval(),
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


def check_against(content: bytes, segmenter: Any) -> tuple[float, float]:
    """The share of equal labels, in percent, and the largest difference between logits."""
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    agreement, difference, largest = 100.0, 0.0, 1.0
    for batch in CHECKED_BATCHES:
        blotches = torch.rand(batch, 3, 6, 10, generator=torch.Generator().manual_seed(batch))
        images = (255 * F.interpolate(blotches, segmenter.size)).byte().permute(0, 2, 3, 1).numpy()
        labels, logits = session.run(None, {"images": np.ascontiguousarray(images)})
        expected = segmenter.coarse_logits(images).numpy()
        agreement = min(agreement, 100 * float((labels == segmenter.segment(images)).mean()))
        difference = float(np.maximum(difference, np.abs(logits - expected).max()))
        largest = max(largest, float(np.abs(expected).max()))
    if agreement < LEAST_AGREEMENT or not difference <= LOGIT_TOLERANCE * largest:
        raise StoppedError(
            f"Under ONNX Runtime, {agreement:.2f}% of the labels equal PyTorch's, and logits "
            f"differ by {difference:.1e}. Nothing was written. Serve the model with MLflow instead."
        )
    return agreement, difference
