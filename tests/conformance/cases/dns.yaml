# Host names, /etc/hosts and /etc/resolv.conf. No case sends a query.
---
name: cluster-first
about: By default a pod asks the cluster's DNS and searches its namespace; dnsConfig is merged in without repeats.
needs: [cluster]
pod:
  dnsConfig:
    nameservers: [127.0.0.53]
    searches: [svc.cluster.local, extra.test]
    options: [{name: ndots, value: "2"}]
  containers: &show [command: [cat, /etc/resolv.conf]]
steps:
  - logs:
      $re: "nameserver [\\d.]+\nnameserver 127.0.0.53\n"
      $lines: [search <<ns>>.svc.cluster.local svc.cluster.local cluster.local extra.test, "options ndots:2"]
  - {start: {containers: *show}, pod: plain}
  - {logs: {$lines: [search <<ns>>.svc.cluster.local svc.cluster.local cluster.local, "options ndots:5"]}, pod: plain}
---
name: default-policy
about: Policy Default gives the node's resolver, and so does ClusterFirst on the host network.
needs: [cluster]
pod:
  dnsPolicy: Default
  containers: &show [command: [cat, /etc/resolv.conf]]
steps:
  - logs: {$has: nameserver, $not: {$has: cluster.local}, $save: nodes}
  - {start: {hostNetwork: true, containers: *show}, pod: host}
  - {logs: <<nodes>>, pod: host}
  - {start: {hostNetwork: true, dnsPolicy: ClusterFirstWithHostNet, containers: *show}, pod: both}
  - {logs: {$has: search <<ns>>.svc.cluster.local}, pod: both}
---
name: subdomain
about: With a subdomain, /etc/hosts has the full name, and setHostnameAsFQDN makes it the host name.
needs: [cluster]
pod:
  hostname: ship
  subdomain: fleet
  containers: &show [sh: hostname; cat /etc/hostname; tail -n 1 /etc/hosts]
steps:
  - status: {podIP: {$save: ip}}
  - logs: "ship\nship\n<<ip>>\tship.fleet.<<ns>>.svc.cluster.local\tship\n"
  - {start: {hostname: ship, subdomain: fleet, setHostnameAsFQDN: true, containers: *show}, pod: full}
  - {logs: {$re: \Aship\.fleet\.<<ns>>\.svc\.cluster\.local\n}, pod: full}
---
name: full-name-too-long
about: A pod whose full name cannot be a host name does not start.
needs: [cluster]
pod:
  hostname: a-name-that-is-long-enough-to-overflow
  subdomain: fleet
  setHostnameAsFQDN: true
  containers: [sh: "true"]
steps:
  - event: {type: Warning, reason: FailedCreatePodSandBox, message: {$has: too long}}
  - status: {phase: Pending}
---
name: long-pod-name
about: A long pod name is cut to 63 characters for the host name, without a dash at the end.
pod:
  metadata: {name: &name a123456789b123456789c123456789d123456789e123456789f123456789g1-and-more}
  containers: [command: [hostname]]
steps:
  - {logs: "a123456789b123456789c123456789d123456789e123456789f123456789g1\n", pod: *name}
---
name: hosts-on-the-host-network
about: A hostNetwork pod gets the node's hosts file plus its aliases, and ignores its own hostname field.
pod:
  hostNetwork: true
  hostname: ship
  hostAliases: [{ip: 127.0.0.9, hostnames: [one.test, two.test]}]
  containers: [sh: hostname; cat /etc/hosts]
steps:
  - logs: {$lines: ["# Kubernetes-managed hosts file (host network).", "127.0.0.9\tone.test\ttwo.test"], $not: {$lines: [ship]}}
---
name: own-files-win
about: A volume mounted at /etc/hosts or /etc/resolv.conf replaces the managed file.
objects:
  - {kind: ConfigMap, metadata: {name: files}, data: {hosts: "my hosts\n", resolver: "my resolver\n"}}
pod:
  volumes: [{name: files, configMap: {name: files}}]
  containers:
    - command: [cat, /etc/hosts, /etc/resolv.conf]
      volumeMounts:
        - {name: files, mountPath: /etc/hosts, subPath: hosts}
        - {name: files, mountPath: /etc/resolv.conf, subPath: resolver}
steps:
  - logs: "my hosts\nmy resolver\n"
---
name: edits-to-the-managed-files
about: The start of a container undoes the pod's changes to /etc/hosts, but not those to /etc/resolv.conf.
pod:
  initContainers: [{name: edit, sh: "echo '# edited' | tee -a /etc/hosts /etc/resolv.conf"}]
  containers: [sh: grep edited /etc/hosts /etc/resolv.conf]
steps:
  - status: {phase: Succeeded}
  - logs: "/etc/resolv.conf:# edited\n"
