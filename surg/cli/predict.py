"""`surg predict` and `surg export`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from surg.cli.models import ModelArgument
from surg.cli.output import JsonOption, print_json
from surg.extras import require_extra


def predict(
    model: ModelArgument,
    source: Annotated[
        Path, Argument(metavar="INPUT", help="A picture, a video, or a folder of them.")
    ],
    out: Annotated[Path, Option(help="The folder for label maps, overlays and tables.")],
    prompt: Annotated[
        str | None, Option(help="Find the instrument that this text names (RoSIS models).")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Segment pictures and videos with a promoted model."""
    from surg.inference.inputs import plan_prediction

    job = plan_prediction(source, out)  # before the model, which takes seconds to load
    from surg.inference.predict import predict_with_bundle
    from surg.progress import Progress
    from surg.registry.versions import BUNDLE_PATH, fetch_model

    with fetch_model(model, BUNDLE_PATH) as bundle, Progress() as progress:
        result = predict_with_bundle(bundle, job, prompt, progress)
    if as_json:
        print_json(asdict(result))
    elif result.frames:
        print(result.describe())
    result.raise_for_failures()


def export(
    model: ModelArgument,
    out: Annotated[Path, Option(help="The ONNX file to write.")],
    as_json: JsonOption = False,
) -> None:
    """Write a class-incremental model as ONNX, checked against PyTorch with ONNX Runtime."""
    require_extra("onnx", "surg export")
    from surg.inference.onnx_export import export_onnx
    from surg.registry.versions import BUNDLE_PATH, fetch_model

    with fetch_model(model, BUNDLE_PATH) as bundle:
        exported = export_onnx(bundle, out)
    if as_json:
        print_json(asdict(exported))
        return
    height, width = exported.size
    print(f"Wrote {exported.path}, for batches of {width}×{height} RGB frames.")
    print(
        f"Under ONNX Runtime, {exported.agreement:.3f}% of the labels equal PyTorch's, "
        f"and logits differ by at most {exported.largest_difference:.1e}."
    )
