# The config for NVIDIA GPUs, with every key at its default. A file for NVIDIA's device plugin or
# GPU feature discovery loads unchanged.
#
# The worker reloads this file when it changes. After a bad edit, the last good config stays in
# force, even across a restart. An edit is also bad if it adds an unknown key or empties the file:
# write {} to get the defaults.
#
# An environment variable, named in brackets, overrides the file. --gpu-operator implies some of
# them: see docs/gpu-operator.md. docs/gpus.md describes all the rest.

version: v1

flags:
  # What to advertise for a GPU that has MIG on. With none, the whole GPU. With single, its MIG
  # devices as nvidia.com/gpu, and all GPUs must be partitioned alike. With mixed, its MIG devices
  # by profile, as in nvidia.com/mig-1g.5gb. [MIG_STRATEGY]
  migStrategy: none

  # Hand out the GPUs through DRA, and not as a device plugin: see docs/dra.md. [NODEMARK_NVIDIA_DRA]
  dra: false

  # Label the GPUs, but let another program hand them out. [NODEMARK_NVIDIA_LABELS_ONLY]
  labelsOnly: false

  # The host's folder that holds the driver. Empty means /. [NVIDIA_DRIVER_ROOT]
  nvidiaDriverRoot: ""
  # The host's folder that holds the driver's dev folder. Empty means the driver root.
  # [NVIDIA_DEV_ROOT]
  nvidiaDevRoot: ""
  # The host's folder for MPS daemons and their clients. Empty means /run/nvidia/mps. [MPS_ROOT]
  mpsRoot: ""

  # Give containers GPUDirect Storage. Unset, it is off, unless the GPU Operator runs here and its
  # kernel module is loaded.
  # gdsEnabled: false # [GDS_ENABLED]
  # Give containers InfiniBand. Unset, it is chosen as for gdsEnabled.
  # mofedEnabled: false # [MOFED_ENABLED]
  # Give containers GDRCopy. Unset, it is chosen as for gdsEnabled.
  # gdrcopyEnabled: false # [GDRCOPY_ENABLED]

  plugin:
    # How the list of GPUs is passed to the container runtime: one or more of envvar, volume-mounts,
    # cdi-annotations and cdi-cri. [DEVICE_LIST_STRATEGY]
    deviceListStrategy: [envvar]
    # How GPUs are identified in that list: uuid or index. [DEVICE_ID_STRATEGY]
    deviceIDStrategy: uuid
    # Also give the kubelet the device nodes, which its static CPU manager needs. [PASS_DEVICE_SPECS]
    passDeviceSpecs: false
    # Take replicas from the device that is least used (distributed) or most used (packed).
    # [SHARED_DEVICES_ALLOCATION_POLICY]
    sharedDevicesAllocationPolicy: distributed

    # What the keys of the strategy cdi-annotations begin with.
    cdiAnnotationPrefix: cdi.k8s.io/ # [CDI_ANNOTATION_PREFIX]
    # The program on the host that CDI hooks run. [NVIDIA_CDI_HOOK_PATH]
    nvidiaCTKPath: /usr/bin/nvidia-ctk

  gfd:
    # Leave out the label nvidia.com/gfd.timestamp. [GFD_NO_TIMESTAMP]
    noTimestamp: false
    # The file from which the label nvidia.com/gpu.machine is read. [GFD_MACHINE_TYPE_FILE]
    machineTypeFile: /sys/class/dmi/id/product_name

imex:
  # With [0], containers get IMEX channel 0 if the host has it. [IMEX_CHANNEL_IDS]
  channelIDs: []
  # When true, all GPUs are unhealthy if the host lacks that channel. [IMEX_REQUIRED]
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
