# Generated from deploy/helm/nodemark/templates/master.yaml by scripts/manifests.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: nodemark-master
  namespace: "nodemark"
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: master
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: nodemark
      app.kubernetes.io/component: master
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: nodemark-master
  namespace: "nodemark"
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: master
data:
  master.yaml: |
    {}
---
apiVersion: v1
kind: Service
metadata:
  name: nodemark-master
  namespace: "nodemark"
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: master
spec:
  selector:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: master
  ports:
    # The port is not named grpc, because a service mesh would then treat it as plaintext.
    - {name: tls, port: 8443, targetPort: tls, protocol: TCP}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nodemark-master
  namespace: "nodemark"
  labels:
    app.kubernetes.io/name: nodemark
    app.kubernetes.io/component: master
spec:
  replicas: 2
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: nodemark
      app.kubernetes.io/component: master
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nodemark
        app.kubernetes.io/component: master
    spec:
      serviceAccountName: nodemark-master
      # Flags read NODEMARK_* variables, and service links would set NODEMARK_MASTER_PORT and the like.
      enableServiceLinks: false
      priorityClassName: system-cluster-critical
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - podAffinityTerm:
              labelSelector:
                matchLabels:
                  app.kubernetes.io/component: master
                  app.kubernetes.io/name: nodemark
              topologyKey: kubernetes.io/hostname
            weight: 100
      tolerations:
      - effect: NoSchedule
        key: node-role.kubernetes.io/control-plane
        operator: Exists
      - effect: NoExecute
        key: node.kubernetes.io/not-ready
        operator: Exists
        tolerationSeconds: 60
      - effect: NoExecute
        key: node.kubernetes.io/unreachable
        operator: Exists
        tolerationSeconds: 60
      - operator: Exists
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          # With a maxSkew of 1, this would score as high as the anti-affinity, and could cancel it
          # out.
          maxSkew: 3
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: nodemark
              app.kubernetes.io/component: master
      containers:
        - name: master
          args:
            - master
            - --config=/etc/nodemark/config/master.yaml
            - --parallelism=10
            - --max-qps=200
          image: "nodemark:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - {name: NODEMARK_LOG_FORMAT, value: text}
            - {name: NODEMARK_LOG_LEVEL, value: info}
            - {name: NODEMARK_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: NODEMARK_ADVERTISE_ADDRESS, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: tls, containerPort: 8443, protocol: TCP}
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
              memory: 2Gi
            requests:
              cpu: 100m
              memory: 384Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - {name: config, mountPath: /etc/nodemark/config, readOnly: true}
      volumes:
        - {name: config, configMap: {name: nodemark-master}}
