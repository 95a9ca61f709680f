"""`surg data`: import and inspect datasets."""

import typer

app = typer.Typer(help="Import and inspect datasets.", no_args_is_help=True)
