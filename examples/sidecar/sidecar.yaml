# An init container, a sidecar and a job share a volume. The sidecar is stopped once the job is done.
apiVersion: v1
kind: Pod
metadata:
  name: survey
spec:
  restartPolicy: Never
  initContainers:
    - name: prepare
      image: host
      command: [sh, -c, 'echo "reading,value" > /data/readings.csv']
      volumeMounts: &data
        - {name: data, mountPath: /data}
    - name: shipper
      image: host
      restartPolicy: Always
      command: [sh, -c, 'trap "cat /data/readings.csv; exit" TERM; while sleep 0.2; do :; done']
      volumeMounts: *data
  containers:
    - name: sensor
      image: host
      command: [sh, -c, 'for n in 1 2 3; do echo "$n,2$n.5" >> /data/readings.csv; sleep 0.3; done']
      volumeMounts: *data
  volumes:
    - name: data
      emptyDir: {}
