"""Writes `old_store.db.xz`, an embedded store of MLflow 3.10.0.

pip install --no-deps --target /tmp/old mlflow==3.10.0
PYTHONPATH=/tmp/old python tests/tracking/make_old_store.py
"""

import lzma
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from surg.quiet import silence_libraries

OLD_STORE = Path(__file__).resolve().with_name("old_store.db.xz")


def main():
    silence_libraries()
    import mlflow

    assert mlflow.__version__ == "3.10.0"
    # MLflow stores the working folder, as the default experiment's location.
    with TemporaryDirectory() as folder, chdir("/"):
        database = Path(folder, "mlflow.db")
        client = mlflow.MlflowClient(f"sqlite:///{database}", f"sqlite:///{database}")
        location = "file:///srv/surg/home/mlflow/artifacts/earlier"
        run = client.create_run(client.create_experiment("earlier", location)).info
        client.log_metric(run.run_id, "val/miou", 61.5)
        client.create_registered_model("earlier")
        client.create_model_version("earlier", f"{run.artifact_uri}/model", run.run_id)
        client.set_registered_model_alias("earlier", "champion", "1")
        OLD_STORE.write_bytes(lzma.compress(database.read_bytes()))


if __name__ == "__main__":
    main()
