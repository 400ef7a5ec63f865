# Needs no registry: `image: host` is a private view of this machine's own programs.
apiVersion: v1
kind: Pod
metadata:
  name: hello
spec:
  restartPolicy: Never
  containers:
    - name: hello
      image: host
      command: [sh, -c, 'echo "Hello from coracle! I am process $$$$ of pod $HOSTNAME, at $POD_IP."']
      env:
        - name: POD_IP
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
