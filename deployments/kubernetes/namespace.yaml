apiVersion: v1
kind: Namespace
metadata:
  name: stagein
  labels:
    pod-security.kubernetes.io/enforce: privileged # the stricter levels forbid host paths
