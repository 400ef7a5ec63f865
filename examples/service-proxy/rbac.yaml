# What `coracle run --service-proxy` needs beyond a node's own access. Apply it to the cluster once.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: coracle-service-proxy
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: coracle-service-proxy
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: coracle-service-proxy}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
