//! The NodeResourceTopology follows real pods, with periodic scans turned off.

use std::{fs, os::unix::fs::symlink, time::Duration};

use futures::{StreamExt, stream::BoxStream};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    config::Kubeconfig,
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{Value, json};
use tokio::{
    process::Command,
    time::{Instant, timeout},
};

use crate::{
    e2e::Process,
    fake_nvml::{FakeNvml, Machine},
    support::{Lab, NODE},
};

const WAIT_TIMEOUT: Duration = Duration::from_mins(1);

/// Turns on the worker's topology scans, and copies this machine's NUMA nodes, which the kubelet
/// sees, into the lab's `/`.
fn with_topology(lab: &Lab, mut worker: Command) -> Command {
    for node in fs::read_dir("/sys/devices/system/node").unwrap() {
        for name in ["cpulist", "distance", "meminfo"] {
            let path = node.as_ref().unwrap().path().join(name);
            if let Ok(content) = fs::read_to_string(&path) {
                lab.write(&path.to_str().unwrap()[1..], &content);
            }
        }
    }
    worker.args(["--plugins=none", "--topology", "--topology-interval=0"]);
    worker
}

/// A watch that yields every version of the objects of one kind.
struct Versions(BoxStream<'static, Value>);

impl Versions {
    fn of(group: &str, version: &str, kind: &str) -> Self {
        let client = Client::try_from(Kubeconfig::read_from(Lab::kubeconfig()).unwrap());
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        let api = Api::<DynamicObject>::all_with(client.unwrap(), &kind);
        let objects = watcher(api, watcher::Config::default()).applied_objects();
        Self(objects.map(|object| json!(object.unwrap())).boxed())
    }

    /// Deletes every NodeResourceTopology, and then watches that kind.
    async fn of_topology(lab: &Lab) -> Self {
        lab.kubectl(&["delete", "node-res-topo", "--all"]).await;
        Self::of("topology.node.k8s.io", "v1alpha2", "NodeResourceTopology")
    }

    async fn next(&mut self) -> Value {
        timeout(WAIT_TIMEOUT, self.0.next()).await.unwrap().unwrap()
    }

    async fn until(&mut self, check: impl Fn(&Value) -> bool) -> Instant {
        while !check(&self.next().await) {}
        Instant::now()
    }
}

/// Sums one field of a resource over all zones.
fn total(object: &Value, resource: &str, field: &str) -> u64 {
    let zones = object["zones"].as_array().unwrap().iter();
    let resources = zones.flat_map(|zone| zone["resources"].as_array().unwrap());
    let amounts = resources.filter(|it| it["name"] == resource);
    (amounts.map(|it| it[field].as_str().unwrap().parse::<u64>().unwrap())).sum()
}

/// Starts and deletes a pod that takes one of `resource`, and checks that the available amount
/// drops from `free` and returns to it.
async fn take_and_return(lab: &Lab, versions: &mut Versions, resource: &str, free: u64) {
    let has = |count| move |object: &Value| total(object, resource, "available") == count;
    let mut pods = Versions::of("", "v1", "Pod");
    let (pod, placed, lowered) = tokio::join!(
        lab.pod("taker", json!({resource: 1, "memory": "32Mi"})),
        pods.until(|pod| pod["spec"]["nodeName"] == NODE),
        versions.until(has(free - 1)),
    );
    let deletion = async {
        pod.delete().await;
        Instant::now()
    };
    let (gone, returned) = tokio::join!(deletion, versions.until(has(free)));
    let (down, up) = (lowered - placed, returned - gone);
    eprintln!(
        "{resource}: lowered {down:?} after the pod was placed, back {up:?} after it was gone"
    );
    assert!(down < Duration::from_secs(1), "{down:?}");
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn a_pinned_cpu_is_deducted_within_a_second_and_returns() {
    let lab = Lab::acquire().await;
    let mut versions = Versions::of_topology(&lab).await;
    let master = lab.master(&[]).await;
    let _worker = Process::start(&mut with_topology(&lab, lab.worker_of(&master)));
    let first = versions.next().await;
    let free = total(&first, "cpu", "capacity") - 1;
    assert_eq!(total(&first, "cpu", "available"), free, "{first}");
    assert_eq!(first["topologyPolicies"], json!(["None"]));
    take_and_return(&lab, &mut versions, "cpu", free).await;
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn a_late_device_appears_and_is_deducted_within_a_second_and_returns() {
    const GPU: &str = "nvidia.com/gpu";
    let lab = Lab::acquire().await;
    let mut versions = Versions::of_topology(&lab).await;
    let master = lab.master(&[]).await;
    let _worker = Process::start(&mut with_topology(&lab, lab.worker_of(&master)));
    assert_eq!(total(&versions.next().await, GPU, "capacity"), 0);

    let nvml = FakeNvml::install(&lab.root, Machine::a100s(2));
    let mut plugin = lab.worker();
    plugin.arg("--nvml-library").arg(nvml.library());
    let _plugin = Process::start(plugin.arg("--state-dir").arg(lab.scratch.path()));
    versions.until(|it| total(it, GPU, "available") == 2).await;
    lab.until_allocatable(GPU, 2).await;
    take_and_return(&lab, &mut versions, GPU, 2).await;
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn pods_on_shared_cpus_change_only_the_fingerprint() {
    let lab = Lab::acquire().await;
    let mut versions = Versions::of_topology(&lab).await;
    let master = lab.master(&[]).await;
    let _worker = Process::start(&mut with_topology(&lab, lab.worker_of(&master)));
    let first = versions.next().await;
    // The first pod is Guaranteed but has no whole CPU. The second has a whole CPU but is not
    // Guaranteed.
    for limits in [json!({"cpu": "500m", "memory": "32Mi"}), json!({"cpu": 1})] {
        let pod = lab.pod("sharer", limits).await;
        let with = versions.next().await;
        assert_eq!(with["zones"], first["zones"]);
        assert_eq!(with["attributes"][0]["name"], "nodeTopologyPodsFingerprint");
        pod.delete().await;
        assert_eq!(versions.next().await["attributes"], first["attributes"]);
    }
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn a_restart_of_the_kubelet_causes_no_write() {
    let lab = Lab::acquire().await;
    let mut versions = Versions::of_topology(&lab).await;
    let pod = lab.pod("taker", json!({"cpu": 1, "memory": "32Mi"})).await;
    let master = lab.master(&[]).await;
    let mut command = with_topology(&lab, lab.worker_of(&master));
    let worker = Process::start(command.arg("--log-level=debug"));
    let free = total(&versions.next().await, "cpu", "available");

    lab.restart_kubelet().await;
    worker.until_logged(r#""trigger":"follow_up""#).await;
    pod.delete().await;
    let next = versions.next().await;
    assert_eq!(total(&next, "cpu", "available"), free + 1, "{next}");
    assert_eq!(total(&next, "cpu", "allocatable"), free + 1, "{next}");
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn policy_and_scope_come_from_configz() {
    let lab = Lab::acquire().await;
    let mut versions = Versions::of_topology(&lab).await;
    let master = lab.master(&[]).await;
    let mut command = with_topology(&lab, lab.worker_of(&master));
    // Use a kubelet folder without config.yaml, so that the policy can come only from the URI.
    let sockets = lab.host_path("var/lib/kubelet/pod-resources");
    symlink(sockets, lab.scratch.path().join("pod-resources")).unwrap();
    command
        .args(["--kubelet-config-uri", "https://127.0.0.1:10250/configz"])
        .args(["--kubelet-token-file", &lab.file("token", "any")])
        .arg("--kubelet-dir")
        .arg(lab.scratch.path())
        .arg("--kubelet-ca-file")
        .arg(lab.host_path("var/lib/kubelet/pki/kubelet.crt"));

    // The kubelet's certificate is not valid for this address.
    let mut worker = Process::start(&mut command);
    assert_eq!(versions.next().await["attributes"], Value::Null);
    worker.until_logged("invalid peer certificate").await;
    worker.kill().await;
    let _worker = Process::start(command.arg("--kubelet-insecure-tls"));
    let attributes = json!([
        {"name": "topologyManagerPolicy", "value": "none"},
        {"name": "topologyManagerScope", "value": "container"},
    ]);
    assert_eq!(versions.next().await["attributes"], attributes);
}
