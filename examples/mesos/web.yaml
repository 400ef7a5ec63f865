# A web server on an agent with the attribute rack:a, behind whichever host port Mesos offers.
apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  nodeSelector:
    k8s.mesosphere.io/attribute-rack: a
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "mkdir /www; echo ahoy | tee /www/index.html; exec httpd -f -p 80 -h /www"]
      ports:
        - name: http
          containerPort: 80
