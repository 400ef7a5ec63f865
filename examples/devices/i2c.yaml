# Reads an LM75 thermometer at address 0x48 on bus 1.
apiVersion: v1
kind: Pod
metadata:
  name: i2c
spec:
  containers:
    - name: main
      image: busybox:1.37
      command:
        - sh
        - -c
        - |
          while :; do
            printf '%d C\n' "`i2cget -y 1 0x48 0`"
            sleep 10
          done
      resources:
        limits: {coracle/i2c: 1}
      securityContext:
        runAsUser: 65534
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
  terminationGracePeriodSeconds: 1
