# Lets nodes learn each other's pod subnets and addresses, so that the built-in bridge can route between them.
# Every node can then read every Node object. See docs/networking.md.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: coracle-pod-routes
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: coracle-pod-routes
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: coracle-pod-routes}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
