# An MQTT broker that keeps its retained messages on disk, and a sensor that finds it by name. From the LAN:
#   mosquitto_sub -h BOARD -p 31883 -t 'home/#' -v
# Anyone on the LAN may connect. Add a password_file before you trust it with anything.
#
# The image is pulled from Docker Hub. For a board with no internet, on another machine:
#   docker pull --platform linux/arm64 eclipse-mosquitto:2
#   docker save eclipse-mosquitto:2 | ssh BOARD sudo coracle image import -
# Any image with mosquitto, mosquitto_pub and a shell will do, such as Debian with mosquitto and mosquitto-clients.
apiVersion: v1
kind: ConfigMap
metadata:
  name: mqtt
data:
  mosquitto.conf: |
    listener 1883
    allow_anonymous true
    persistence true
    persistence_location /mosquitto/data/
    connection_messages false
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mqtt
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Mi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mqtt
spec:
  # Two brokers must not share the database.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: mqtt}
  template:
    metadata:
      labels: {app: mqtt}
    spec:
      securityContext: {runAsUser: 1883, runAsGroup: 1883, fsGroup: 1883}
      containers:
        - name: mosquitto
          image: eclipse-mosquitto:2
          command: [mosquitto, -c, /mosquitto/config/mosquitto.conf]
          ports:
            - {name: mqtt, containerPort: 1883}
          readinessProbe:
            tcpSocket: {port: mqtt}
          resources:
            limits: {memory: 32Mi}
          volumeMounts:
            - {name: config, mountPath: /mosquitto/config}
            - {name: data, mountPath: /mosquitto/data}
      volumes:
        - name: config
          configMap: {name: mqtt}
        - name: data
          persistentVolumeClaim: {claimName: mqtt}
---
apiVersion: v1
kind: Service
metadata:
  name: mqtt
spec:
  type: NodePort
  selector: {app: mqtt}
  ports:
    - {name: mqtt, port: 1883, targetPort: mqtt, nodePort: 31883}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sensor
spec:
  selector:
    matchLabels: {app: sensor}
  template:
    metadata:
      labels: {app: sensor}
    spec:
      securityContext: {runAsUser: 1883, runAsGroup: 1883}
      containers:
        - name: sensor
          image: eclipse-mosquitto:2
          command:
            - sh
            - -c
            - |
              trap exit TERM
              while :; do
                mosquitto_pub -h mqtt -t home/board/load -r -m "$(cut -d ' ' -f 1 /proc/loadavg)"
                sleep 5 & wait
              done
