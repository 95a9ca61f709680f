# From the repository's root: docker build --file cluster/Dockerfile --tag surg:0.1.0 .
# torch's wheels bring CUDA and NCCL, so a node needs only NVIDIA's driver and container toolkit.
FROM python:3.14-slim-trixie

# Ray's launcher copies files with rsync and ssh; KubeRay's probes call wget.
# Debian withdraws superseded versions, so pinning them would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

# No virtual environment: the launcher's login shell would drop it from PATH.
# The dependencies take gigabytes, so they get a layer that outlasts changes to the code.
WORKDIR /opt/source
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
e = p['optional-dependencies']; \
print(*p['dependencies'], *e['backgrounds'], *e['cluster'], *e['onnx'], *e['smp'], \
'mlflow[auth]', sep='\n')" \
    > requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt
COPY README.md ./
COPY surg surg
COPY search_spaces search_spaces
RUN pip install --no-cache-dir --no-deps .

WORKDIR /opt/surg
COPY sweeps sweeps
COPY cluster/smoke.py cluster/

# 1000 is also the SSH user of cloud images, who owns the files that the launcher mounts.
RUN useradd --create-home --uid 1000 surg
USER 1000
ENV HOME=/home/surg \
    SURG_HOME=/home/surg/state \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL="" \
    RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    MLFLOW_SKIP_PIP_REQUIREMENTS_CHECK=true \
    HF_HUB_DISABLE_TELEMETRY=1 \
    ORT_DISABLE_TELEMETRY=1 \
    DO_NOT_TRACK=1 \
    AWS_EC2_METADATA_DISABLED=true
# Without this file in its home, a Ray head queries cloud metadata addresses.
RUN mkdir --mode=700 "$SURG_HOME" "$HOME/.ray" && echo '{}' > "$HOME/ray_bootstrap_config.yaml"

CMD ["surg", "--help"]
