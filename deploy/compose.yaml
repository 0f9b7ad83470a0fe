# Prefect and a Dask cluster on one machine. Only Prefect's UI is published, on loopback.
#
#   export POSTGRES_PASSWORD=...  OARLOCK_DATA=/a/folder/that/user/1000/may/write
#   docker compose -f deploy/compose.yaml up --build                 # add --profile gpu for GPUs
#   export PREFECT_API_URL=http://127.0.0.1:4200/api                 # in another terminal, for a client
#   export PREFECT_API_AUTH_STRING="$(docker exec oarlock-prefect-1 cat /keys/password)"
#
# The UI's login takes the same text. In a run's parameters, paths start with /data and the cluster
# is {"address": "tls://scheduler:8786"}.
#
# The machine's other users can reach the containers' ports, published or not. So the first start
# makes a password for Prefect and a TLS key for Dask, which stay in the volume `keys`.
name: oarlock

x-tls: &tls
  DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION: "true"
  DASK_DISTRIBUTED__COMM__TLS__CA_FILE: /keys/cert.pem
  DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT: /keys/cert.pem
  DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY: /keys/key.pem
  DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT: /keys/cert.pem
  DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY: /keys/key.pem
  DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT: /keys/cert.pem
  DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY: /keys/key.pem

x-oarlock: &oarlock
  build: {context: .., dockerfile: deploy/Dockerfile}
  init: true
  restart: unless-stopped
  volumes: ["${OARLOCK_DATA:?name a folder for data and runs}:/data", "keys:/keys"]
  environment: *tls

x-worker: &worker
  <<: *oarlock
  # Ranks on one host sum their gradients here. With less, they use TCP.
  shm_size: 2gb
  depends_on: [scheduler]

services:
  keys:
    <<: *oarlock
    restart: "no"
    command:
      - sh
      - -ec
      - |
        umask 077
        cd /keys
        [ -s password ] || python -c "import secrets; print('oarlock:' + secrets.token_hex(16))" > password
        [ -s cert.pem ] || openssl req -x509 -newkey rsa:3072 -nodes -days 3650 -subj /CN=dask -keyout key.pem -out cert.pem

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
    command:
      - sh
      - -ec
      - |
        PREFECT_SERVER_API_AUTH_STRING="$$(cat /keys/password)"
        export PREFECT_SERVER_API_AUTH_STRING
        exec prefect server start --host 0.0.0.0
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD}@postgres/prefect
      PREFECT_UI_API_URL: http://127.0.0.1:4200/api
      PREFECT_UI_STATIC_DIRECTORY: /tmp/prefect-ui
    ports: ["127.0.0.1:4200:4200"]
    depends_on:
      keys: {condition: service_completed_successfully}
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      retries: 60

  prefect-worker:
    <<: *oarlock
    command:
      - sh
      - -ec
      - |
        PREFECT_API_AUTH_STRING="$$(cat /keys/password)"
        export PREFECT_API_AUTH_STRING
        prefect work-pool create oarlock --type process --overwrite
        prefect --no-prompt deploy --prefect-file /etc/prefect.yaml --all
        exec prefect worker start --pool oarlock
    environment:
      <<: *tls
      PREFECT_API_URL: http://prefect:4200/api
    configs: [{source: deployments, target: /etc/prefect.yaml}]
    depends_on:
      prefect: {condition: service_healthy}

  scheduler:
    <<: *oarlock
    command: dask scheduler --protocol tls --no-dashboard --dashboard-address 127.0.0.1:0
    depends_on:
      keys: {condition: service_completed_successfully}

  cpu-workers:
    <<: *worker
    command: oarlock worker tls://scheduler:8786

  gpu-workers:
    <<: *worker
    profiles: [gpu]
    build: {context: .., dockerfile: deploy/Dockerfile.cuda}
    command: oarlock worker tls://scheduler:8786 --gpu
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

configs:
  deployments: {file: ./prefect.yaml}

volumes:
  keys:
  postgres:
