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
    rollingUpdate: {maxUnavailable: "10%"}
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
            # Where NVIDIA's runtime is the default, this keeps it from injecting the driver into
            # this pod.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            - {name: "NODEMARK_NVIDIA_CONFIG", value: "/etc/nodemark/nvidia/default"}
          ports:
            - {name: http, containerPort: 8080, protocol: TCP}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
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
            # The kubelet's folder and the state folder belong to root.
            runAsUser: 0
            # NVML opens the GPUs' devices and shows MIG only to a privileged container, and sysfs
            # shows a vGPU only to CAP_SYS_ADMIN.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: token, mountPath: /var/run/secrets/nodemark, readOnly: true}
            - {name: ca, mountPath: /etc/nodemark/ca, readOnly: true}
            - {name: config, mountPath: /etc/nodemark/config, readOnly: true}
            - {name: state, mountPath: /var/lib/nodemark}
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
        # The master creates this ConfigMap, so on a first install this pod waits for the master.
        - {name: ca, configMap: {name: nodemark-ca}}
        - {name: config, configMap: {name: nodemark-worker}}
        - {name: state, hostPath: {path: /var/lib/nodemark, type: DirectoryOrCreate}}
        - {name: kubelet, hostPath: {path: "/var/lib/kubelet", type: Directory}}
        - {name: nvidia, configMap: {name: "nodemark-nvidia"}}
        - {name: host, hostPath: {path: /}}
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
