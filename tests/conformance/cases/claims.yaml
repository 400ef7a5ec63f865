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
---
name: fs-group-on-root-mismatch
about: OnRootMismatch changes a volume's files only when its top directory does not suit the group.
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
  containers: [{sh: cd /dir; umask 077; touch file; chgrp 8000 .; chmod 2770 ., volumeMounts: [{name: dir, mountPath: /dir}]}]
steps:
  - status: {phase: Succeeded}
  - pod: same
    start:
      securityContext: {fsGroup: 8000, fsGroupChangePolicy: OnRootMismatch}
      volumes: &volumes [{name: data, persistentVolumeClaim: {claimName: data}}]
      containers: &look [{sh: "stat -c '%a %g' /data/file", volumeMounts: [{name: data, mountPath: /data}]}]
  - {logs: "600 0\n", pod: same}
  - delete: pod/same
  - pod: other
    start: {securityContext: {fsGroup: 8001, fsGroupChangePolicy: OnRootMismatch}, volumes: *volumes, containers: *look}
  - {logs: "660 8001\n", pod: other}
---
name: fs-group-cannot-be-applied
about: A pod runs even if the owner of its local volume's files cannot be changed.
needs: [cluster]
objects:
  - kind: PersistentVolume
    metadata: {name: <<ns>>}
    spec:
      capacity: {storage: 1Mi}
      accessModes: [ReadWriteOnce]
      local: {path: /run/<<ns>>/fixed}
      claimRef: {namespace: <<ns>>, name: data}
      nodeAffinity: {required: {nodeSelectorTerms: [matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [<<node>>]}]]}}
  - kind: PersistentVolumeClaim
    metadata: {name: data}
    spec: {volumeName: <<ns>>, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
pod:
  volumes: [{name: dir, hostPath: {path: /run/<<ns>>, type: DirectoryOrCreate}}]
  containers:
    - sh: cd /dir; mkdir fixed; mount -t tmpfs tmpfs fixed; echo ahoy > fixed/word; mount -o remount,ro fixed && echo up; sleep 3600
      securityContext: {privileged: true}
      volumeMounts: [{name: dir, mountPath: /dir, mountPropagation: Bidirectional}]
steps:
  - logs: "up\n"
  - pod: user
    start:
      securityContext: {fsGroup: 8000}
      volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
      containers: [{sh: cat /data/word; stat -c %g /data/word, volumeMounts: [{name: data, mountPath: /data}]}]
  - {logs: "ahoy\n0\n", pod: user}
  - delete: pod/user
  - exec: umount /dir/fixed
---
name: group-annotation
about: Every container of a pod joins the group that one of its volumes names.
needs: [cluster]
objects:
  - kind: PersistentVolume
    metadata: {name: <<ns>>, annotations: {pv.beta.kubernetes.io/gid: "7500"}}
    spec: {capacity: {storage: 1Mi}, accessModes: [ReadWriteOnce], hostPath: {path: /run/<<ns>>}, claimRef: {namespace: <<ns>>, name: data}}
  - kind: PersistentVolumeClaim
    metadata: {name: data}
    spec: {volumeName: <<ns>>, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
pod:
  securityContext: {runAsUser: 4321}
  volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
  containers: [{sh: id -G, volumeMounts: [{name: data, mountPath: /data}]}, {name: bystander, sh: id -G}]
steps:
  - logs: "0 7500\n"
  - {logs: "0 7500\n", container: bystander}
