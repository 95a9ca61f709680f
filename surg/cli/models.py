"""`surg promote` and `surg predict`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from surg.cli.output import JsonOption, print_json, print_table


def promote(
    sweep: Annotated[str, Argument(help="The sweep's name.")], as_json: JsonOption = False
) -> None:
    """Check the best trial's model, score it on the test split, and make it the champion."""
    from surg.progress import Progress
    from surg.search.record import open_sweep

    record = open_sweep(sweep)
    from surg.search.winner import best_candidate
    from surg.tracking import promotion

    with Progress() as progress:
        promoted = promotion.promote(best_candidate(record, progress), sweep)
    if as_json:
        print_json(asdict(promoted))
        return
    scores = promoted.metrics
    names = [n.removeprefix("val/") for n in scores if n.startswith("val/") and "/share/" not in n]
    rows = [[name, scores[f"val/{name}"], scores.get(f"test/{name}", "-")] for name in names]
    print_table(["%", "validation", "test"], rows)
    print(f"Trial {promoted.trial} is now {promoted.uri} (version {promoted.version}).")


def predict(
    model: Annotated[str, Argument(help="Such as models:/dwf@champion.")],
    source: Annotated[Path, Argument(metavar="INPUT", help="A picture.")],
    out: Annotated[Path, Option(help="The folder for label maps and overlays.")],
    as_json: JsonOption = False,
) -> None:
    """Segment a picture with a promoted model."""
    from surg.tracking import predict as prediction

    written = prediction.predict(model, source, out)
    if as_json:
        print_json(written)
    else:
        print("\n".join(f"Wrote {path}" for path in written.values()))
