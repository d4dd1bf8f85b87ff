time: 2026-01-02T12:00:00Z
started: 2026-01-02T11:00:00Z
version: v1.0.0
node: worker-1
nodeMissing: true
backend: legacy
synced: true
source: {kind: api, location: "https://192.0.2.10:6443", lastContact: 2026-01-02T11:55:00Z, error: connection refused}
families:
- name: IPv4
  services: 1
  endpoints: 3
  rules: 40
  lastWrite: {time: 2026-01-02T11:58:00Z, seconds: 0.58, rules: 12}
  pending: 3
  pendingSince: 2026-01-02T11:58:45Z
  backoff: {failures: 4, retryAt: 2026-01-02T12:00:08Z, error: out of memory}
lock: {waitingSince: 2026-01-02T11:59:48Z, holder: pid 812 (firewall-sync)}
ports:
  mode: accept-close
  held: 2
  busy: [{port: 30080, protocol: TCP, error: address already in use}]
  hit: [{port: 30053, protocol: UDP, hits: 1204, last: 2026-01-02T11:59:30Z}]
ejected:
- {service: default/kubernetes, endpoint: "192.0.2.11:6443", since: 2026-01-02T11:30:00Z, error: timeout}
quarantined:
- {service: shop/cart, family: IPv4, since: 2026-01-02T11:45:00Z, error: the kernel rejects a rule}
conflicts:
- {frontend: "192.0.2.80:80/TCP", winner: shop/web, losers: [test/web, test/old]}
repairs:
- {time: 2026-01-02T11:10:00Z, family: IPv4, what: first}
- {time: 2026-01-02T11:20:00Z, family: IPv4, what: second}
- {time: 2026-01-02T11:30:00Z, family: IPv4, what: third}
- {time: 2026-01-02T11:40:00Z, family: IPv4, what: fourth}
- {time: 2026-01-02T11:59:00Z, family: IPv4, what: the nat table was flushed}
degraded:
- {family: IPv4, feature: recent, consequence: Services work without affinity}
leftovers:
- {where: iptables-nft (IPv4), remedy: run sluice --cleanup}
