time: 2026-01-02T12:00:00Z
node: worker-1
backend: nft
healthy: true
source: {kind: manifests, location: /etc/sluice, error: "/etc/sluice/web.yaml:8: \e[2Jbroken\nline"}
families: [{name: IPv4}]
ports: {mode: "off"}
