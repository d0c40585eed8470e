# Values for OpenShift, where nodemark has not been tested. The master sets no UID, so restricted-v2
# admits it.

openshift: true

worker:
  seLinuxOptions: {type: spc_t}

master:
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
    - {key: node-role.kubernetes.io/master, operator: Exists, effect: NoSchedule}
