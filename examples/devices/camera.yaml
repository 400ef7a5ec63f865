# Takes frames from a camera, with the board's own v4l2-ctl: the package v4l-utils.
apiVersion: v1
kind: Pod
metadata:
  name: camera
spec:
  containers:
    - name: main
      image: host
      command:
        - sh
        - -c
        - |
          exec v4l2-ctl --device /dev/video0 --stream-mmap
      resources:
        limits: {coracle/camera: 1}
      securityContext:
        runAsUser: 65534
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
  terminationGracePeriodSeconds: 1
