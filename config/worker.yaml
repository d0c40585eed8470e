# The worker's config, with every key at its default. NFD's nfd-worker.conf loads unchanged.
#
# The worker reloads this file when it changes. After a bad edit, the last good config stays in
# force, even across a restart. An edit is also bad if it adds an unknown key or empties the file:
# write {} to get the defaults.
# A list replaces its default; write [] for an empty one. docs/discovery.md describes the sources.

core:
  # Time between full scans; at least 1s. Hotplug and changes to features.d and custom.d do not
  # wait for it. With 0, only those cause a scan.
  sleepInterval: 60s

  # The sources that are read. Entries apply in order, and -NAME takes one away: [all, -usb]. The
  # names are cpu, custom, kernel, local, memory, network, pci, storage, system and usb, and fake,
  # which "all" leaves out.
  featureSources: [all]
  # The sources whose labels are reported, written as in featureSources.
  labelSources: [all]

  # Report only the labels whose name, after any "/", matches this regular expression.
  # labelWhiteList: "^(cpu|pci)-"

  # Feature sets not to send to the master, by name or as a prefix with "*": [kernel.config,
  # "usb.*"]. Their labels stay, and custom rules still see them, but NodeFeatureRules do not.
  noPublishFeatures: []

  # Scan, but send the master nothing.
  noPublish: false

sources:
  cpu:
    cpuid:
      # CPU flags that get no label.
      attributeBlacklist: [
        AVX10, BMI1, BMI2, CLMUL, CMOV, CX16, ERMS, F16C, HTT, LZCNT, MMX, MMXEXT, NX, POPCNT,
        RDRAND, RDSEED, RDTSCP, SGX, SGXLC, SSE, SSE2, SSE3, SSE4, SSE42, SSSE3, TDX_GUEST,
      ]
      # If not empty, only these CPU flags get a label.
      attributeWhitelist: []

  kernel:
    # A kernel config file to try before the usual places. The path is not relative to --host-root.
    kconfigFile: ""
    # The options that become labels, without CONFIG_.
    configOpts: [NO_HZ, NO_HZ_IDLE, NO_HZ_FULL, PREEMPT]

  pci:
    # A device gets a label if its class starts with one of these. Keep the quotes.
    deviceClassWhitelist: ["03", "0b40", "12"]
    # What the label's name is made of, always in this order:
    # class, vendor, device, subsystem_vendor, subsystem_device.
    deviceLabelFields: [class, vendor]

  usb:
    deviceClassWhitelist: ["0e", "ef", "fe", "ff"]
    # What the label's name is made of: any of class, vendor, device and serial.
    deviceLabelFields: [class, vendor, device]

  # Rules that the worker runs itself. They are written like those of a NodeFeatureRule, and give
  # only labels.
  custom: []
  # custom:
  #   - name: vfio
  #     labels:
  #       example.com/vfio: "true"
  #     matchFeatures:
  #       - feature: kernel.enabledmodule
  #         matchExpressions:
  #           vfio_pci: {op: Exists}
