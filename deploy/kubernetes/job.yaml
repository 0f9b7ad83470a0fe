# A nightly run that makes its own Dask cluster. It needs the Dask operator, the two images in a
# registry, and a Secret `oarlock-s3` with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
apiVersion: v1
kind: ConfigMap
metadata: {name: oarlock-job}
data:
  job.toml: |
    name = "nightly"
    output = "s3://bucket/runs/nightly"
    gpus = 1

    [data]
    train = "s3://bucket/annotations"

    [gate]
    margin = 0.01

    [cluster]
    kind = "kubernetes"
    workers = 4

    [cluster.options]
    image = "oarlock"
    idle_timeout = 3600
    resources = { requests = { cpu = "1", memory = "2Gi" } }
    env = [
      { name = "AWS_ACCESS_KEY_ID", valueFrom = { secretKeyRef = { name = "oarlock-s3", key = "AWS_ACCESS_KEY_ID" } } },
      { name = "AWS_SECRET_ACCESS_KEY", valueFrom = { secretKeyRef = { name = "oarlock-s3", key = "AWS_SECRET_ACCESS_KEY" } } },
    ]

    [cluster.gpu_options]
    image = "oarlock-cuda"
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: oarlock}
spec:
  schedule: "0 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3
      # Bad input and a failed gate would fail again.
      podFailurePolicy:
        rules:
          - action: FailJob
            onExitCodes: {operator: In, values: [2, 3]}
      template:
        metadata:
          labels: {app: oarlock}
        spec:
          serviceAccountName: oarlock
          restartPolicy: Never
          terminationGracePeriodSeconds: 120
          securityContext: {runAsNonRoot: true}
          containers:
            - name: oarlock
              image: oarlock
              args: [oarlock, run, /job/job.toml]
              envFrom: [{secretRef: {name: oarlock-s3}}]
              volumeMounts: [{name: job, mountPath: /job}]
          volumes: [{name: job, configMap: {name: oarlock-job}}]
