"""Turns off the libraries' telemetry, since surg handles patient video."""

import os

QUIET_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # Ray otherwise still reports that it is disabled
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under uv, each worker would rebuild the environment
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SKIP_PIP_REQUIREMENTS_CHECK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",  # ONNX Runtime reports to its maker by default
    "DO_NOT_TRACK": "1",
}
REAL_HOME = "SURG_REAL_HOME"  # see `surg.execution.local.quiet_environment`


def silence_libraries() -> None:
    if REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ.pop(REAL_HOME)
    os.environ.update(QUIET_ENVIRONMENT)
    # Users who rely on an instance role for S3 can set this to "false".
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
