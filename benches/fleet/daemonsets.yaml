# DaemonSets that select on nodemark's labels, so that the brake has something to check.
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpu-driver
  namespace: default
spec:
  selector:
    matchLabels: {app: gpu-driver}
  template:
    metadata:
      labels: {app: gpu-driver}
    spec:
      nodeSelector: {feature.node.kubernetes.io/gpu: "true"}
      containers:
        - {name: main, image: registry.example.com/gpu-driver}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rdma-driver
  namespace: default
spec:
  selector:
    matchLabels: {app: rdma-driver}
  template:
    metadata:
      labels: {app: rdma-driver}
    spec:
      nodeSelector: {feature.node.kubernetes.io/rdma: "true"}
      containers:
        - {name: main, image: registry.example.com/rdma-driver}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: aes-tuner
  namespace: default
spec:
  selector:
    matchLabels: {app: aes-tuner}
  template:
    metadata:
      labels: {app: aes-tuner}
    spec:
      nodeSelector: {feature.node.kubernetes.io/cpu-cpuid.AESNI: "true"}
      containers:
        - {name: main, image: registry.example.com/aes-tuner}
