apiVersion: v1
kind: Namespace
metadata:
  name: nodemark
  labels:
    # Workers mount folders of the host.
    pod-security.kubernetes.io/enforce: privileged
    # Users' NodeFeatures and groups may be here. See deletion-policy.yaml in the folder above.
    nodemark.io/protected: "true"
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
