# Blinks an LED on line 17, with the board's own gpioset: the package gpiod, version 2.
apiVersion: v1
kind: Pod
metadata:
  name: gpio
spec:
  containers:
    - name: main
      image: host
      command:
        - sh
        - -c
        - |
          exec gpioset --chip gpiochip0 --toggle 500ms 17=1
      resources:
        limits: {coracle/gpio: 1}
      securityContext:
        runAsUser: 65534
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
  terminationGracePeriodSeconds: 1
