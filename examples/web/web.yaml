# A web server on port 8080 of the node. Edit the page and it changes in place; edit the pod and it is replaced.
apiVersion: v1
kind: ConfigMap
metadata:
  name: site
data:
  index.html: |
    <h1>Served by coracle</h1>
---
apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  containers:
    - name: httpd
      image: busybox:1.37
      command: [httpd, -f, -v, -p, "8080", -h, /site]
      ports:
        - {name: http, containerPort: 8080, hostPort: 8080}
      readinessProbe:
        httpGet: {port: http, path: /}
      resources:
        limits: {memory: 16Mi}
      securityContext:
        runAsUser: 65534
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: site, mountPath: /site}
  terminationGracePeriodSeconds: 2
  volumes:
    - name: site
      configMap: {name: site}
