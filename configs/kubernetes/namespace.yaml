apiVersion: v1
kind: Namespace
metadata:
  name: tailor
  labels:
    # The other levels forbid host paths and added capabilities.
    pod-security.kubernetes.io/enforce: privileged
