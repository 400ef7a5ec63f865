# Logs what a serial adapter receives, and goes on after it has been replugged.
apiVersion: v1
kind: Pod
metadata:
  name: serial
spec:
  containers:
    - name: main
      image: busybox:1.37
      command:
        - sh
        - -c
        - |
          while :; do
            stty -F /dev/ttyRADIO 115200 raw -echo && cat /dev/ttyRADIO
            sleep 1
          done
      resources:
        limits: {coracle/serial: 1}
      securityContext:
        runAsUser: 65534
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
  terminationGracePeriodSeconds: 1
