target: 10.96.0.10:80
frontends:
- service: default/web
  portName: http
  kind: ClusterIP
  family: IPv4
  address: 10.96.0.10
  port: 80
  protocol: TCP
  from: {address: 10.244.0.5, kind: pod}
  verdict: forwarded
  affinitySeconds: 10800
  endpoints:
  - {address: "10.244.0.5:8080", share: 0.995, masquerade: true, local: true}
  - {address: "10.244.11.20:8080", share: 0.005, terminating: true}
  leftOut:
  - {address: "10.244.2.7:8080", reason: not ready}
  notes: [the client is one of the endpoints]
  rules:
  - {table: nat, chain: KUBE-SERVICES, index: 2, text: '-d 10.96.0.10/32 -m comment --comment "default/web:http cluster IP" -j KUBE-SVC-A', counters: {packets: 12345, bytes: 740700}}
  - {table: nat, chain: KUBE-SVC-A, index: 1, text: '-m comment --comment web -j KUBE-SEP-1', counters: {packets: 0, bytes: 0}}
  - {table: nat, chain: KUBE-SVC-A, index: 2, text: -j KUBE-SEP-2}
  - {table: nat, chain: KUBE-SVC-A, index: 3, text: -j KUBE-SEP-3}
  - {table: nat, chain: KUBE-SVC-A, index: 4, text: -j KUBE-SEP-4}
  - {table: nat, chain: KUBE-SVC-A, index: 5, text: -j KUBE-SEP-5}
  - {table: nat, chain: KUBE-SVC-A, index: 6, text: -j KUBE-SEP-6}
  - {table: nat, chain: KUBE-SVC-A, index: 7, text: -j KUBE-SEP-7}
  - {table: nat, chain: KUBE-SVC-A, index: 8, text: -j KUBE-SEP-8}
