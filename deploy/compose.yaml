# Prefect and a Dask cluster on one machine. Only Prefect's UI is published, on loopback.
#
#   export POSTGRES_PASSWORD=...  OARLOCK_DATA=/a/folder/that/user/1000/may/write
#   docker compose -f deploy/compose.yaml up --build                 # add --profile gpu for GPUs
#
# In a run's parameters, paths start with /data and the cluster is {"address": "tcp://scheduler:8786"}.
name: oarlock

x-oarlock: &oarlock
  build: {context: .., dockerfile: deploy/Dockerfile}
  init: true
  restart: unless-stopped
  volumes: ["${OARLOCK_DATA:?name a folder for data and runs}:/data"]

x-worker: &worker
  <<: *oarlock
  # Ranks on one host sum their gradients here. With less, they use TCP.
  shm_size: 2gb
  depends_on: [scheduler]

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password of letters and digits}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, -U, prefect]
      interval: 5s
      retries: 20

  prefect:
    <<: *oarlock
    command: prefect server start --host 0.0.0.0
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD}@postgres/prefect
      PREFECT_UI_API_URL: http://127.0.0.1:4200/api
      PREFECT_UI_STATIC_DIRECTORY: /tmp/prefect-ui
    ports: ["127.0.0.1:4200:4200"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      retries: 60

  prefect-worker:
    <<: *oarlock
    command:
      - sh
      - -c
      - >-
        prefect work-pool create oarlock --type process --overwrite &&
        prefect --no-prompt deploy --prefect-file /etc/prefect.yaml --all &&
        exec prefect worker start --pool oarlock
    environment:
      PREFECT_API_URL: http://prefect:4200/api
    configs: [{source: deployments, target: /etc/prefect.yaml}]
    depends_on:
      prefect: {condition: service_healthy}

  scheduler:
    <<: *oarlock
    command: dask scheduler --no-dashboard --dashboard-address 127.0.0.1:0

  cpu-workers:
    <<: *worker
    command: oarlock worker tcp://scheduler:8786

  gpu-workers:
    <<: *worker
    profiles: [gpu]
    build: {context: .., dockerfile: deploy/Dockerfile.cuda}
    command: oarlock worker tcp://scheduler:8786 --gpu
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

configs:
  deployments: {file: ./prefect.yaml}

volumes:
  postgres:
