# What `coracle mesos executor` needs, for the user `coracle-mesos-executor`.
# Unlike a node's, these rights are not confined to the pods of one machine.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: coracle-mesos-executor
rules:
  # It creates mirrors, and annotates a pod that names its node.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [pods/binding, serviceaccounts/token]
    verbs: [create]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [""]
    resources: [pods/status, nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [configmaps, secrets, persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  # Only for --service-proxy.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  # To check who asks its HTTPS server for logs or exec.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: coracle-mesos-executor
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: coracle-mesos-executor}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: coracle-mesos-executor}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: coracle-mesos-executor
  namespace: kube-node-lease
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: coracle-mesos-executor
  namespace: kube-node-lease
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: coracle-mesos-executor}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: coracle-mesos-executor}
