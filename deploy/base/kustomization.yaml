# nodemark without the CRDs and the namespace, so deleting this deletes none of users' objects.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../rbac
  - quota.yaml
  - master.yaml
  - worker.yaml
  - ownership-policy.yaml
patches:
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: Namespace
      metadata: {name: nodemark}
