"""Real servers on loopback: PostgreSQL, an S3-compatible store and MLflow."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from pyarrow import fs

from surg.execution.local import free_port, kill_process_tree
from tests.execution.watching import wait_for

SECRET = "hunter2hunter2"


def find_program(name):
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    return shutil.which(name) or (debian and str(debian[-1])) or None


@contextmanager
def serving(port, words, stop=signal.SIGKILL, **options):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, words)), **quiet, **options) as server:

        def listens():
            assert server.poll() is None, f"{words[0]} ended"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_for(listens)
            yield
        finally:
            if stop == signal.SIGKILL:
                kill_process_tree(server.pid)
            else:
                server.send_signal(stop)


@contextmanager
def postgres():
    """Yield the URL of an empty database."""
    port = free_port(0)
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        Path(folder, "password").write_text(SECRET)
        setup = ["-D", "data", "-U", "surg", "-A", "scram-sha-256", "--pwfile=password", "-N"]
        options = {"user": user, "cwd": folder}
        subprocess.run([find_program("initdb"), *setup], check=True, capture_output=True, **options)
        words = [
            find_program("postgres"),
            "-D",
            "data",
            "-p",
            port,
            "-h",
            "127.0.0.1",
            "-k",
            folder,
        ]
        with serving(port, words, signal.SIGINT, **options):
            ready = [find_program("pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(port)]
            wait_for(lambda: subprocess.run(ready).returncode == 0)
            yield f"postgresql://surg:{SECRET}@127.0.0.1:{port}/postgres"


@contextmanager
def object_store(folder):
    """Yield a URI in an empty bucket."""
    port = free_port(0)
    variables = {"MINIO_ROOT_USER": "surg", "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
    variables |= {
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }  # the first would contact MinIO's server
    words = ["minio", "server", folder / "objects", "--address", f"127.0.0.1:{port}"]
    with serving(port, words, env=os.environ | variables):
        options = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
        files, _ = fs.FileSystem.from_uri(
            f"s3://surg:{SECRET}@x?{options}&allow_bucket_creation=true"
        )

        def has_bucket():
            with suppress(OSError):  # it listens before it is ready
                files.create_dir("bucket")
                return True

        wait_for(has_bucket)
        yield f"s3://surg:{SECRET}@bucket/surg?{options}"


@contextmanager
def tracking_server(folder, port):
    words = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", port]
    words += ["--workers", 1, "--backend-store-uri", f"sqlite:///{folder}/served.db"]
    variables = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with serving(port, words, env=variables, cwd=folder):
        yield
