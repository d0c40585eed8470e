# Generated from deploy/helm/nodemark/templates/worker.yaml by scripts/manifests.
apiVersion: v1
kind: ConfigMap
metadata:
  name: nodemark-worker
  namespace: "nodemark"
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: worker
data:
  worker.yaml: |
    {}
  topology.yaml: |
    {}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: nodemark-nvidia
  namespace: "nodemark"
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: worker
data:
  "default": |
    version: v1
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nodemark-worker
  namespace: "nodemark"
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: worker
spec:
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 10%
  selector:
    matchLabels:
      app.kubernetes.io/name: nodemark
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nodemark
        app.kubernetes.io/component: worker
    spec:
      serviceAccountName: nodemark-worker
      automountServiceAccountToken: false
      # Flags read NODEMARK_* variables, and service links would set NODEMARK_MASTER_PORT and the like.
      enableServiceLinks: false
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
              - key: type
                operator: NotIn
                values:
                - virtual-kubelet
      tolerations:
      - operator: Exists
      containers:
        - name: worker
          args:
            - worker
            - --config=/etc/nodemark/config/worker.yaml
            - --http-listen=:8080
            - --plugins=nvidia
            - --kubelet-dir=/var/lib/kubelet
          image: "nodemark:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - {name: NODEMARK_LOG_FORMAT, value: text}
            - {name: NODEMARK_LOG_LEVEL, value: info}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: NODEMARK_HOST_ROOT, value: /host}
            - {name: NODEMARK_STATE_DIR, value: /var/lib/nodemark}
            - {name: NODEMARK_EXTRA_CUSTOM_DIR, value: /etc/kubernetes/node-feature-discovery/custom.d}
            # Where NVIDIA's runtime is the default, this keeps it from injecting the driver into
            # this pod.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            - {name: "NODEMARK_NVIDIA_CONFIG", value: "/etc/nodemark/nvidia/default"}
          ports:
            - {name: http, containerPort: 8080, protocol: TCP}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            failureThreshold: 300
            periodSeconds: 1
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            failureThreshold: 6
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
            runAsUser: 0
          volumeMounts:
            - {name: token, mountPath: /var/run/secrets/nodemark, readOnly: true}
            - {name: ca, mountPath: /etc/nodemark/ca, readOnly: true}
            - {name: config, mountPath: /etc/nodemark/config, readOnly: true}
            - {name: state, mountPath: /var/lib/nodemark}
            - {name: nodemark-custom, mountPath: /etc/kubernetes/node-feature-discovery/custom.d}
            # The whole folder is mounted, since the kubelet may recreate device-plugins.
            - {name: kubelet, mountPath: /var/lib/kubelet, readOnly: false, mountPropagation: HostToContainer}
            - {name: nvidia, mountPath: /etc/nodemark/nvidia, readOnly: true}
            # A driver may be anywhere on the host, and is mounted and unmounted while this pod runs.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            # The host's /var/run is a link to /run.
            - {name: cdi, mountPath: /host/run/cdi}
      volumes:
        - name: token
          projected:
            sources:
              - serviceAccountToken: {audience: nodemark, path: token}
        # The master creates this ConfigMap. It is optional, so that devices are served before any
        # master has run.
        - {name: ca, configMap: {name: nodemark-ca, optional: true}}
        - {name: config, configMap: {name: nodemark-worker}}
        - {name: state, hostPath: {path: /var/lib/nodemark, type: DirectoryOrCreate}}
        # This folder is there even when empty. If it were missing, the worker would take that for a
        # lost mount, and keep the labels of ConfigMaps that you have removed.
        - {name: nodemark-custom, emptyDir: {}}
        - {name: kubelet, hostPath: {path: "/var/lib/kubelet", type: Directory}}
        - {name: nvidia, configMap: {name: "nodemark-nvidia"}}
        - {name: host, hostPath: {path: /}}
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
