# The pipeline and each of its stages, for a work pool whose workers have Oarlock installed.
#
#   prefect work-pool create oarlock --type process
#   prefect deploy --prefect-file deploy/prefect.yaml --all
#   prefect worker start --pool oarlock
name: oarlock

# The flows are an installed package, so there is no code to fetch.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

definitions:
  pool: &pool
    name: oarlock
    job_variables:
      # Prefect reads these before it imports Oarlock.
      env:
        DO_NOT_TRACK: "1"
        PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"
        PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS: "false"

deployments:
  - name: default
    entrypoint: oarlock_flows.flows.pipeline
    work_pool: *pool
    concurrency_limit: 1
    # To retrain every night, give the job file's keys as parameters:
    # schedules:
    #   - cron: "0 3 * * *"
    # parameters:
    #   output: /data/runs/nightly
    #   data: {train: /data/annotations, test: /data/test.conll}
    #   gate: {margin: 0.01}

  - name: default
    entrypoint: oarlock_flows.flows.tune
    work_pool: *pool
    concurrency_limit: 1

  - name: default
    entrypoint: oarlock_flows.stages.preprocess
    work_pool: *pool

  - name: default
    entrypoint: oarlock_flows.stages.train
    work_pool: *pool

  - name: default
    entrypoint: oarlock_flows.stages.evaluate
    work_pool: *pool

  - name: default
    entrypoint: oarlock_flows.stages.annotate
    work_pool: *pool

  - name: default
    entrypoint: oarlock_flows.stages.audit
    work_pool: *pool

  - name: default
    entrypoint: oarlock_flows.stages.drift
    work_pool: *pool

  - name: default
    entrypoint: oarlock_flows.stages.promote
    work_pool: *pool

  - name: default
    entrypoint: oarlock_flows.stages.rollback
    work_pool: *pool
