"""Oarlock's Prefect flows and command line. Importing this turns Prefect's telemetry off."""

import os

# Prefect reads these when it is imported, here and in every process started from here.
os.environ.update(
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS="false",
)
