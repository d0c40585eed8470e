# Generated from deploy/helm/nodemark/templates/rbac/worker.yaml by scripts/manifests.
# Without DRA, a worker may write nothing. Its account's token tells the master which node it is on.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nodemark-worker
  namespace: "nodemark"
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: worker
automountServiceAccountToken: false
