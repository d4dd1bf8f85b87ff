target: default/web
frontends:
- service: default/web
  kind: ClusterIP
  family: IPv6
  address: "fd00:96::10"
  port: 80
  protocol: TCP
  from: {kind: node, assumed: true}
  verdict: forwarded
  endpoints: &endpoints [{address: "[fd00::5]:8080", share: 0.5}, {address: "[fd00::6]:8080", share: 0.5}]
  rules: [{table: nat, chain: KUBE-SERVICES, index: 1, text: -j KUBE-SVC-A}]
- {service: default/web, kind: NodePort, family: IPv6, port: 30080, protocol: TCP, from: {kind: pod, assumed: true}, verdict: forwarded, endpoints: *endpoints}
- {service: default/web, kind: LoadBalancer, family: IPv4, address: 192.0.2.80, port: 80, protocol: TCP, from: {address: 203.0.113.0, kind: outside, assumed: true}, verdict: dropped, reason: no endpoint on this node}
notes: [packet counters are not available]
