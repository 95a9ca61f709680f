# MLflow, PostgreSQL and S3-compatible storage, on one machine that the nodes can reach.
# The passwords come from cluster/.env, and have no defaults; docs/deployment.md says how to start.
# The ports open on loopback, or on BIND_ADDRESS, which should be a private address.
name: surg

x-quiet: &quiet
  RAY_USAGE_STATS_ENABLED: "0"
  RAY_USAGE_STATS_REPORT_URL: ""
  RAY_ENABLE_UV_RUN_RUNTIME_ENV: "0"
  MLFLOW_DISABLE_TELEMETRY: "true"
  MLFLOW_MODEL_CATALOG_URI: ""
  MLFLOW_SKIP_PIP_REQUIREMENTS_CHECK: "true"
  HF_HUB_DISABLE_TELEMETRY: "1"
  ORT_DISABLE_TELEMETRY: "1"
  DO_NOT_TRACK: "1"
  AWS_EC2_METADATA_DISABLED: "true"

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: surg
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?Set it in cluster/.env}

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: surg
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it in cluster/.env}
      POSTGRES_DB: studies
    configs:
      - source: mlflow-database
        target: /docker-entrypoint-initdb.d/mlflow.sql
    volumes:
      - postgres:/var/lib/postgresql
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:5432:5432
    healthcheck:
      # Over TCP, since the server that runs the first set-up listens on its socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=surg, --dbname=studies]
      interval: 5s
      retries: 24

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command:
      - server
      - -ip=127.0.0.1  # only the S3 gateway checks keys, so the rest stays inside the container
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment: *s3-keys
    volumes:
      - s3:/data
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:8333:8333
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      retries: 24

  bucket:
    image: surg:0.1.0
    pull_policy: never  # it is built here; a registry's image of that name could be anyone's
    depends_on:
      s3: {condition: service_healthy}
    environment:
      <<: [*quiet, *s3-keys]
      AWS_ENDPOINT_URL: http://s3:8333
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        if "surg" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="surg")

  mlflow:
    image: surg:0.1.0
    pull_policy: never
    restart: unless-stopped
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}
    command:
      - mlflow
      - server
      - --app-name=basic-auth
      - --host=0.0.0.0
      - --workers=2
      - --backend-store-uri=postgresql+psycopg://surg@postgres/mlflow
      - --artifacts-destination=s3://surg/artifacts
    working_dir: /home/surg/state  # where MLflow keeps its users
    environment:
      <<: [*quiet, *s3-keys]
      PGPASSWORD: ${POSTGRES_PASSWORD:?Set it in cluster/.env}
      MLFLOW_S3_ENDPOINT_URL: http://s3:8333
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD:?Set it in cluster/.env}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SESSION_KEY:?Set it in cluster/.env}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"  # its runners take gigabytes
    volumes:
      - mlflow:/home/surg/state
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:5000:5000
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:5000/health"]
      interval: 5s
      retries: 24

configs:
  # Optuna and MLflow both keep a table `alembic_version`, so they cannot share a database.
  mlflow-database:
    content: CREATE DATABASE mlflow;

volumes:
  postgres:
  s3:
  mlflow:
