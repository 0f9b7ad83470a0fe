# What a run may do, and who may reach its cluster.
apiVersion: v1
kind: ServiceAccount
metadata: {name: oarlock}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: oarlock}
rules:
  - apiGroups: [kubernetes.dask.org]
    resources: [daskclusters, daskworkergroups, daskworkergroups/scale, daskautoscalers]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [pods, pods/log, pods/status, services]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: oarlock}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: oarlock}
subjects: [{kind: ServiceAccount, name: oarlock}]
---
# dask-kubernetes connects without TLS, so this is what keeps other pods from running code there.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: oarlock}
spec:
  podSelector:
    matchExpressions: [{key: dask.org/cluster-name, operator: Exists}]
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions: [{key: dask.org/cluster-name, operator: Exists}]
        - podSelector:
            matchLabels: {app: oarlock}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: dask-operator}
