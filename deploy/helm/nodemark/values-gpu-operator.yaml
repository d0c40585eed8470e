# Values for a cluster where NVIDIA's GPU Operator manages the driver. See docs/gpu-operator.md.

nvidia:
  gpuOperator:
    # This also gives NVIDIA's variables the values that the operator gives them.
    enabled: true

# The operator finds its nodes by the labels that these settings give.
master:
  config:
    extraLabelNs: [nvidia.com]
worker:
  config:
    sources:
      pci:
        deviceClassWhitelist: ["02", "0200", "0207", "0300", "0302"]
        deviceLabelFields: [vendor]
