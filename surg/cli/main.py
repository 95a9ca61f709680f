"""The `surg` command. Commands import what they need when they run, so that help is instant."""

import typer

from surg.cli import (
    cache,
    cluster,
    compare,
    data,
    demo,
    doctor,
    models,
    predict,
    prompts,
    report,
    reproduce,
    run,
    score,
    settings,
    sweep,
)
from surg.cli.output import run_with_error_handling

app = typer.Typer(
    help="Hyperparameter sweeps for surgical-instrument segmentation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(data.app, name="data")
app.add_typer(models.app, name="models")
app.add_typer(cluster.app, name="cluster")
app.add_typer(cache.app, name="cache")
app.command()(demo.demo)
app.command()(run.run)
app.command()(sweep.sweep)
app.command()(compare.compare)
app.command()(reproduce.reproduce)
app.command()(sweep.status)
app.command()(report.report)
app.command()(sweep.ui)
app.command()(models.promote)
app.command()(predict.predict)
app.command()(predict.export)
app.command()(score.score)
app.command()(prompts.prompts)
app.command()(settings.settings)
app.command()(doctor.doctor)


def main() -> None:
    run_with_error_handling(app)
