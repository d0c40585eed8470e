# The config for NVIDIA GPUs, with every key at its default. A file for NVIDIA's device plugin or
# GPU feature discovery loads unchanged.
#
# The worker reloads this file when it changes; after a bad edit the last good config stays, also
# across a restart. An edit is bad too if it brings in an unknown key, or empties the file: write {}
# to get the defaults.
# A variable, named in brackets, beats the file, and --gpu-operator implies some: see
# docs/gpu-operator.md. docs/gpus.md describes all the rest.

version: v1

flags:
  # What is offered of a GPU that has MIG on. With none, the whole GPU. With single, its MIG
  # devices as nvidia.com/gpu, and all GPUs must be cut alike. With mixed, its MIG devices by
  # profile, as in nvidia.com/mig-1g.5gb. [MIG_STRATEGY]
  migStrategy: none

  # Label the GPUs, but leave it to a DRA driver to hand them out. [NODEMARK_NVIDIA_LABELS_ONLY]
  labelsOnly: false

  # The host's folder that holds the driver. Empty means /. [NVIDIA_DRIVER_ROOT]
  nvidiaDriverRoot: ""
  # The host's folder that holds the driver's dev. Empty means the driver's. [NVIDIA_DEV_ROOT]
  nvidiaDevRoot: ""
  # The host's folder for MPS daemons and their clients. Empty means /run/nvidia/mps. [MPS_ROOT]
  mpsRoot: ""

  # Give containers GPUDirect Storage, InfiniBand and GDRCopy. Unset, they are off, unless the GPU
  # Operator runs here and their kernel module is loaded.
  # gdsEnabled: false # [GDS_ENABLED]
  # mofedEnabled: false # [MOFED_ENABLED]
  # gdrcopyEnabled: false # [GDRCOPY_ENABLED]

  plugin:
    # How the container runtime is told of the GPUs: one or more of envvar, volume-mounts,
    # cdi-annotations and cdi-cri. [DEVICE_LIST_STRATEGY]
    deviceListStrategy: [envvar]
    # What it is told: uuid or index. [DEVICE_ID_STRATEGY]
    deviceIDStrategy: uuid
    # Also give the kubelet the device nodes, which its static CPU manager needs. [PASS_DEVICE_SPECS]
    passDeviceSpecs: false
    # Take replicas from the device that is least used (distributed) or most used (packed).
    # [SHARED_DEVICES_ALLOCATION_POLICY]
    sharedDevicesAllocationPolicy: distributed

    cdiAnnotationPrefix: cdi.k8s.io/ # [CDI_ANNOTATION_PREFIX]
    # The program on the host that CDI hooks run. [NVIDIA_CDI_HOOK_PATH]
    nvidiaCTKPath: /usr/bin/nvidia-ctk

  gfd:
    # Leave out the label nvidia.com/gfd.timestamp. [GFD_NO_TIMESTAMP]
    noTimestamp: false
    # Gives the label nvidia.com/gpu.machine. [GFD_MACHINE_TYPE_FILE]
    machineTypeFile: /sys/class/dmi/id/product_name

imex:
  # With [0], containers get IMEX channel 0 if the host has it. [IMEX_CHANNEL_IDS]
  channelIDs: []
  # Without that channel, all GPUs are unhealthy. [IMEX_REQUIRED]
  required: false

# Lets several containers hold one device. By default none is shared. For MPS, write mps in the
# place of timeSlicing.
#
# sharing:
#   timeSlicing:
#     renameByDefault: false # Offer the replicas as <name>.shared
#     failRequestsGreaterThanOne: false # Refuse a request for several; for mps the default is true
#     resources:
#       - name: nvidia.com/gpu # The resource to share
#         replicas: 4 # How many containers may hold each device
#         devices: all # Which of them: all, a count, or a list of indexes and UUIDs
#         rename: nvidia.com/gpu-quarter # The name under which the replicas are offered
