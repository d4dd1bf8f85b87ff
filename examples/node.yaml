# The node that Sluice runs on. Its name must match --hostname-override.
apiVersion: v1
kind: Node
metadata:
  name: demo
spec:
  podCIDRs: [10.244.0.0/24]
status:
  addresses:
    - type: InternalIP
      address: 192.0.2.10
