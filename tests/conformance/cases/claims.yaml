# Persistent volume claims, bound to volumes on the node.
---
name: host-path
about: A claim's data outlives the pod, and a read-only claim refuses writes.
needs: [cluster]
objects:
  - kind: PersistentVolume
    metadata: {name: <<ns>>}
    spec: {capacity: {storage: 1Mi}, accessModes: [ReadWriteOnce], hostPath: {path: /run/<<ns>>, type: DirectoryOrCreate}, claimRef: {namespace: <<ns>>, name: data}}
  - kind: PersistentVolumeClaim
    metadata: {name: data}
    spec: {volumeName: <<ns>>, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
pod:
  volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
  containers: [{sh: echo kept > /data/note, volumeMounts: [{name: data, mountPath: /data, subPath: part}]}]
steps:
  - status: {phase: Succeeded}
  - delete: pod/app
  - pod: reader
    start:
      volumes: [{name: data, persistentVolumeClaim: {claimName: data, readOnly: true}}]
      containers: [{sh: cat /data/part/note; touch /data/new 2>&1, volumeMounts: [{name: data, mountPath: /data}]}]
  - {logs: {$re: "\\Akept\n.*Read-only file system"}, pod: reader}
---
name: local-with-fs-group
about: A local volume's files are handed to the pod's fsGroup.
needs: [cluster]
objects:
  - kind: PersistentVolume
    metadata: {name: <<ns>>}
    spec:
      capacity: {storage: 1Mi}
      accessModes: [ReadWriteOnce]
      local: {path: /run/<<ns>>}
      claimRef: {namespace: <<ns>>, name: data}
      nodeAffinity: {required: {nodeSelectorTerms: [matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [<<node>>]}]]}}
  - kind: PersistentVolumeClaim
    metadata: {name: data}
    spec: {volumeName: <<ns>>, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
pod:
  volumes: [{name: dir, hostPath: {path: /run/<<ns>>, type: DirectoryOrCreate}}]
  containers: [{sh: umask 077; mkdir /dir/old; touch /dir/old/file, volumeMounts: [{name: dir, mountPath: /dir}]}]
steps:
  - status: {phase: Succeeded}
  - pod: user
    start:
      securityContext: {runAsUser: 1234, fsGroup: 8000}
      volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
      containers: [{sh: "stat -c '%a %u:%g' /data/old /data/old/file", volumeMounts: [{name: data, mountPath: /data}]}]
  - {logs: "2770 0:8000\n660 0:8000\n", pod: user}
---
name: waits-until-bound
about: A pod waits while its claim is unbound, and starts once a volume is bound to it.
needs: [cluster]
objects:
  - kind: PersistentVolumeClaim
    metadata: {name: data}
    spec: {storageClassName: <<ns>>, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
pod:
  volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
  containers: [{sh: touch /data/note, volumeMounts: [{name: data, mountPath: /data}]}]
steps:
  - {status: {phase: Pending, containerStatuses.main.state.waiting.reason: ContainerCreating}, hold: 2}
  - create:
      kind: PersistentVolume
      metadata: {name: <<ns>>}
      spec: {storageClassName: <<ns>>, capacity: {storage: 1Mi}, accessModes: [ReadWriteOnce], hostPath: {path: /run/<<ns>>}}
  - status: {phase: Succeeded}
