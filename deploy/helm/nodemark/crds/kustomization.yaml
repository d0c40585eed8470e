apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - acceleratorfunctions.yaml
  - fpgaregions.yaml
  - nodefeaturegroups.yaml
  - nodefeaturerules.yaml
  - nodefeatures.yaml
  - noderesourcetopologies.yaml
# Deleting a CRD deletes its objects.
commonAnnotations:
  argocd.argoproj.io/sync-options: Prune=false,Delete=false
