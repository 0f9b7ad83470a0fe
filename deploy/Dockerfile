# From the repository's root: docker build -f deploy/Dockerfile -t oarlock .
# For transformers, add --build-arg EXTRAS=s3,transformers.
FROM python:3.11-slim-bookworm

ENV DO_NOT_TRACK=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false \
    PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS=false \
    PATH=/opt/oarlock/bin:$PATH

ARG EXTRAS=s3,kubernetes
COPY pyproject.toml README.md LICENSE /src/
COPY pipeline /src/pipeline
COPY flows /src/flows
RUN python -m venv /opt/oarlock && /opt/oarlock/bin/pip install --no-cache-dir "/src[$EXTRAS]"

RUN useradd --create-home --uid 1000 oarlock && install -d -o oarlock -g oarlock /data /keys
USER 1000
WORKDIR /data
CMD ["oarlock", "--help"]
