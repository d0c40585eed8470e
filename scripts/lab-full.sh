# shellcheck shell=bash
# What `scripts/lab --full NODEMARK` adds, so that nodemark can be installed as it is shipped:
#
# - the image nodemark:VERSION, which holds the program NODEMARK as the Dockerfile's image does;
# - the controllers of workloads, accounts, quotas, endpoints and ResourceClaims;
# - a pod network, in which the API server has its Service's address.
#
# There is no kube-proxy and no DNS. Pods send DNS queries to the node's address, where a test can
# answer.

# Further folders in root/: those that pods and their network write, or that a test writes for them.
# shellcheck disable=SC2034
readonly WORKER_FOLDERS=(/etc/kubernetes/node-feature-discovery /run/nvidia /var/lib/cni /var/lib/nodemark)
readonly API_SERVICE_IP=10.96.0.1

describe_pod_network() {
  local plugin
  mkdir /run/cni-plugins
  for plugin in ptp host-local loopback; do ln -s "$(type -P $plugin)" /run/cni-plugins/; done
  echo '{"cniVersion": "0.4.0", "name": "lab", "plugins": [{"type": "ptp",
    "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}'
}

import_nodemark() {
  local version library root=/run/image/root
  read -r _ version _ < <("$1" --version)
  mkdir -p $root/usr/local/bin
  strip -o $root/usr/local/bin/nodemark "$1"
  while read -r library; do
    cp --dereference --parents "$library" $root
  done < <(ldd "$1" | grep -o '/[^ ]*')
  import_image /run/image "nodemark:$version" \
    '{"User": "65532:65532", "Env": ["PATH=/usr/local/bin"], "Entrypoint": ["/usr/local/bin/nodemark"]}'
}

start_controllers() {
  local server controllers=(deployment replicaset daemonset job garbagecollector namespace serviceaccount
    root-ca-cert-publisher resourcequota endpointslice taint-eviction-controller resourceclaim-controller)
  server=$(kubectl config view --output 'jsonpath={.clusters[0].cluster.server}')
  busybox ip address add $API_SERVICE_IP/32 dev lo
  busybox nc -ll -p 443 -e busybox nc 127.0.0.1 "${server##*:}" </dev/null >"$LAB/api-service.log" 2>&1 &
  kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
    --controllers "$(IFS=, && echo "${controllers[*]}")" --root-ca-file "$LAB/cluster/ca.crt" \
    </dev/null >"$LAB/controllers.log" 2>&1 &
  await kubectl get configmap kube-root-ca.crt
}
