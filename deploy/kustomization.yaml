# All that an install needs. `kubectl delete -k deploy/base` uninstalls it. Deleting this folder does
# too, and reports that the CRDs and the namespace are kept.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rbac/namespace.yaml
  - helm/nodemark/crds
  - deletion-policy.yaml
  - base
patches:
  # `kubectl delete -k deploy` also deletes the policy that protects the CRDs. The finalizer keeps
  # that policy in force, so that running the command a second time is as safe as the first.
  - target: {name: nodemark-deletion}
    patch: |
      - op: add
        path: /metadata/finalizers
        value: [nodemark.io/keep-policy]
      - op: add
        path: /metadata/annotations
        value: {argocd.argoproj.io/sync-options: "Prune=false,Delete=false"}
