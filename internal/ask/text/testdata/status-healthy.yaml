time: 2026-01-02T12:00:00Z
started: 2026-01-01T09:00:00Z
version: v1.0.0
node: worker-1
backend: nft
healthy: true
synced: true
source: {kind: api, location: "https://192.0.2.10:6443", lastContact: 2026-01-02T11:59:57Z}
families:
- {name: IPv4, services: 10000, endpoints: 150000, rules: 174211, lastWrite: {time: 2026-01-02T11:59:48Z, seconds: 0.014, rules: 1}}
- {name: IPv6, unavailable: IPv6 is switched off}
ports: {mode: accept-close, held: 12}
