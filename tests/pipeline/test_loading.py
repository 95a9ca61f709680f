"""Tests building recipes from files, presets and `--set`, and the messages for mistakes."""

import subprocess
import sys

import pytest

from surg.engine.dotted_keys import parse_assignments, recipe_yaml
from surg.engine.yaml_files import read_yaml
from surg.errors import UserError
from surg.pipeline.loading import build_recipe, recipe_values, resolve_recipe
from surg.redact import without_credentials
from tests.support import make_tiny, surg


def resolve(source, preset=None, **overrides):
    pipeline, values = resolve_recipe(
        str(source), preset=preset, default_preset="small", overrides=overrides
    )
    return build_recipe(pipeline, values)


def test_overrides_beat_the_file_which_beats_the_preset(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("preset: paper\nbase: {lr: 1e-2, epochs: 3}\nfuse.lambda: 0.2\n")
    recipe = resolve(path, **{"base.epochs": 7})
    assert (recipe.base.epochs, recipe.base.lr, recipe.base.batch_size) == (7, 0.01, 12)
    assert recipe.fuse.strength == 0.2
    assert resolve(path, preset="small").base.batch_size == 8


@pytest.mark.parametrize("pipeline", ["surgcss", "rosis"])
@pytest.mark.parametrize("preset", ["demo", "small", "paper"])
def test_a_resolved_recipe_rebuilds_itself(tmp_path, pipeline, preset):
    recipe = resolve(pipeline, preset)
    (path := tmp_path / "recipe.yaml").write_text(recipe_yaml(pipeline, recipe_values(recipe)))
    assert resolve(path, "demo") == recipe


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("fuse.topk=0.1", "'fuse.topk' is not a setting. Did you mean 'fuse.top_k'"),
        ("fuze.top_k=0.1", "Did you mean 'fuse.top_k'"),
        ("fuse.top_k=2", "fuse.top_k: the value should be less than or equal to 1"),
        ("fuse.top_k=.nan", "fuse.top_k"),
        ("fuse.mode=wighted", "'weighted'"),
        ("data.size=[9000,64]", "data.size"),
        ("fuse.top_k", "key=value"),
        ("data.size=64x64", r"data.size: the value should be a list, such as \[a, b\]"),
        ("model.weights={mine}/file", "not valid YAML. Put text in quotes"),
    ],
)
def test_a_bad_setting_is_named(assignment, message):
    with pytest.raises(UserError, match=message):
        build_recipe("surgcss", parse_assignments([assignment]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("space", [" ", "\u00a0", "\u202f"])
def test_encodings_no_break_spaces_and_numbers_are_read_as_written(tmp_path, space, encoding):
    text = "seed: 042 \nbase:\n  lr: 1e-2 # fast\n  size: [1, 2]\n  list:\n  - a b\n"
    (path := tmp_path / "recipe.yaml").write_text(text.replace(" ", space), encoding)
    base = {"lr": 0.01, "size": [1, 2], "list": [f"a{space}b"]}
    assert read_yaml(path) == {"seed": 42, "base": base}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fuse: {top_k: 0.1}\nfuse: {lambda: 0.2}", "'fuse' is repeated on line 2"),
        ("fuse:\n\ttop_k: 0.1", "at line 2, column 1. Indent with spaces"),
        ("seed: 1\nmodel.weights: mine: new", "at line 2, .* Put text in quotes"),
        ("model.weights: 2024-13-01", r"recipe\.yaml: month must be"),
        ("fuse:\n", "fuse: the value should be lines of the form 'key: value'"),
        ("model: {family: lavt}\ntrain: {lr: 0.1}", "Add the line 'pipeline: rosis'"),
        ("fuze: {top_k: 0.1}", "Did you mean 'fuse.top_k'"),
    ],
)
def test_a_mistake_in_a_file_is_named(tmp_path, text, message):
    (path := tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        resolve(path)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["dwf", "--data", "tiny", "--set", "fuse.lamda=1"], "Did you mean 'fuse.lambda'?"),
        (["dwf", "--data", "tinny"], "Did you mean 'tiny'?"),
        (["dwf", "--data", "tiny", "--set", "data.task=3-2"], "3-2 does not fit the 6 instrument"),
        (["range.yaml", "--data", "tiny"], "low (0.5) must be below high (0.1)"),
        (["dwf", "--data", "tiny", "--workers", "3"], "cannot be shared evenly by 3 workers"),
    ],
)
@pytest.mark.slow
def test_a_mistake_gives_one_message_before_ray_starts(home, tmp_path, words, message):
    make_tiny()
    (tmp_path / "range.yaml").write_text("params: {fuse.top_k: {low: 0.5, high: 0.1}}")
    done = surg("sweep", *words, "--preset", "demo", status=2, cwd=tmp_path)
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert not (home / "ray-home").exists()


def test_help_loads_no_heavy_library():
    check = (
        "import sys, surg.cli.main\n"
        "assert not {'torch', 'ray', 'mlflow', 'optuna', 'numpy', 'pyarrow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize(
    "uri",
    [
        "postgresql://me:hunter2@db:5432/x",
        "s3://me:hunter2/with+slash@bucket/x?endpoint_override=host",
        "postgresql://me:hunter2@more@db/x",
        "postgresql://db/x?sslmode=require&password=hunter2",
        "https://host/x?access_token=hunter2",
    ],
)
def test_credentials_are_hidden(uri):
    hidden = without_credentials(f"Cannot reach '{uri}' today.")
    assert not any(secret in hidden for secret in ("hunter2", "slash", "more"))
    assert hidden.endswith("' today.")
