"""A real MLflow server with logins and an S3 artifact store, as in `cluster/compose.yaml`."""

import os
import sys
from contextlib import contextmanager
from urllib.parse import parse_qs, urlsplit

from surg.execution.head import free_port
from tests.services import SECRET, object_store, serving

AUTH_CONFIG = """
[mlflow]
default_permission = {default_permission}
database_uri = sqlite:///users.db
admin_username = admin
# Hashing the password for each request would take most of the tests' time.
auth_cache_ttl_seconds = 600
"""


@contextmanager
def shared_server(folder, default_permission):
    """Yield the server's address. Its only user is `admin`, whose password is SECRET."""
    config = folder / "auth.ini"
    config.write_text(AUTH_CONFIG.format(default_permission=default_permission))
    with object_store(folder) as storage:
        (endpoint,) = parse_qs(urlsplit(storage).query)["endpoint_override"]
        variables = {
            "AWS_ACCESS_KEY_ID": "surg",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "MLFLOW_S3_ENDPOINT_URL": f"http://{endpoint}",
            "MLFLOW_AUTH_CONFIG_PATH": str(config),
            "MLFLOW_AUTH_ADMIN_PASSWORD": SECRET,
            "MLFLOW_FLASK_SERVER_SECRET_KEY": SECRET * 3,
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
        port = free_port(0)
        words = [sys.executable, "-m", "mlflow", "server", "--app-name=basic-auth", "--workers=1"]
        words += ["--host=127.0.0.1", f"--port={port}", "--backend-store-uri=sqlite:///runs.db"]
        words += ["--artifacts-destination=s3://bucket/artifacts"]
        with serving(port, words, env=os.environ | variables, cwd=folder):
            yield f"http://127.0.0.1:{port}"
