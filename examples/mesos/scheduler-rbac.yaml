# What `coracle mesos scheduler` needs, for the user `coracle-mesos-scheduler`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: coracle-mesos-scheduler
rules:
  # It deletes the pods of a lost executor, and looks up the pod of a task that it does not know.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, delete]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, create, patch]
  - apiGroups: [""]
    resources: [pods/status, nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: coracle-mesos-scheduler
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: coracle-mesos-scheduler}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: coracle-mesos-scheduler}
---
# The leases of nodes that run no executor.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: coracle-mesos-scheduler
  namespace: kube-node-lease
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: coracle-mesos-scheduler
  namespace: kube-node-lease
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: coracle-mesos-scheduler}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: coracle-mesos-scheduler}
---
# Its framework id and its own lease. Both are named `coracle-mesos-` and the --scheduler-name.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: coracle-mesos-scheduler
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [coracle-mesos-default-scheduler]
    verbs: [get]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [coracle-mesos-default-scheduler]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: coracle-mesos-scheduler
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: coracle-mesos-scheduler}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: coracle-mesos-scheduler}
