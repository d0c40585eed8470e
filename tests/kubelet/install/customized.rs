//! The chart on the host's network, with custom rules from a ConfigMap, and at first with no master.

use serde_json::{Value, json};

use super::{GPU, Installation};
use crate::{
    fake_nvml::{FakeNvml, Machine},
    support::NODE,
};

const CUSTOM_DIR: &str = "/etc/kubernetes/node-feature-discovery/custom.d";
/// An account outside nodemark's namespace, as a CI job's would be.
const VIEWER: &str = "--serviceaccount=default:default";

/// A file of custom rules that gives the label `example.com/NAME`.
fn rules(name: &str, value: &str) -> String {
    format!("- {{name: {name}, labels: {{example.com/{name}: {value}}}}}\n")
}

async fn put_config_map(installation: &Installation, value: &str) {
    let map = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "team-rules", "namespace": "nodemark"},
        "data": {"custom.conf": rules("config-map", value)},
    });
    installation.lab.apply(&map.to_string()).await;
}

/// Waits until the Node's labels under `example.com` are exactly these.
async fn until_custom_labels(installation: &Installation, expected: Value) {
    installation
        .until(&format!("the labels are {expected}"), async || {
            let labels = installation.labels().await;
            let custom = (labels.as_object().unwrap().iter()).filter_map(|(key, value)| {
                Some((key.strip_prefix("example.com/")?, value.clone()))
            });
            custom.collect::<Value>() == expected
        })
        .await;
}

async fn until_topology_policy(installation: &Installation, policy: &str) {
    installation
        .until(&format!("the policy is {policy}"), async || {
            let get = [
                "get",
                "noderesourcetopologies",
                "-o=jsonpath={.items[*].attributes}",
            ];
            installation.kubectl(&get).await.contains(policy)
        })
        .await;
}

#[tokio::test]
#[cfg_attr(any(no_chart, no_lab), ignore = "needs helm and a kubelet")]
async fn on_the_hosts_network_gpus_come_before_any_master_and_config_maps_give_labels() {
    let installation = Installation::new("nodemark").await;
    let lab = &installation.lab;
    let _nvml = FakeNvml::install(&lab.root.join("home/kubernetes"), Machine::a100s(2));
    let set_policy = |policy| {
        let config = format!("topologyManagerPolicy: {policy}\n");
        lab.write("home/kubernetes/kubelet.yaml", &config);
    };
    set_policy("restricted");
    lab.write(&format!(".{CUSTOM_DIR}/own"), &rules("host", "a"));
    lab.kubectl(&["create", "namespace", "nodemark"]).await;
    put_config_map(&installation, "a").await;

    let mount = json!([{"name": "made", "mountPath": format!("{CUSTOM_DIR}/made")}]);
    let script = format!(
        "printf %s '{}' >{CUSTOM_DIR}/made/rules",
        rules("init", "a")
    );
    let init = json!({"name": "make", "image": "lab/busybox:1", "command": ["sh", "-c", script], "volumeMounts": mount});
    let values = json!({
        "master": {"hostNetwork": true, "replicas": 1, "nodeSelector": {"masters": "here"}},
        "worker": {
            "hostNetwork": true,
            "customConfigMaps": ["team-rules"],
            "initContainers": [init],
            "extraVolumes": [{"name": "made", "emptyDir": {}}],
            "extraVolumeMounts": mount,
            "extraArgs": ["--nvml-library=/host/home/kubernetes/usr/lib64/libnvidia-ml.so.1"],
        },
        "topology": {"enabled": true, "kubeletConfigUri": "file:///home/kubernetes/kubelet.yaml"},
    });
    let values = lab.file("values.json", &values.to_string());
    let release = ["upgrade", "--install", "nodemark", ".", "--values", &values];
    installation.helm(&release).await;

    // No node has the masters' label yet, so none has run and there is no CA.
    installation
        .until("the GPUs are offered", async || {
            lab.count("allocatable", GPU).await == 2
        })
        .await;
    let ca = ["get", "configmap/nodemark-ca", "--ignore-not-found"];
    assert_eq!(installation.kubectl(&ca).await, "");
    let worker = installation.pods("worker").await;

    lab.kubectl(&["label", "node", NODE, "masters=here"]).await;
    installation.until_rolled_out().await;
    until_custom_labels(
        &installation,
        json!({"config-map": "a", "host": "a", "init": "a"}),
    )
    .await;
    until_topology_policy(&installation, "restricted").await;
    let addresses = ["get", "pods", "-o=jsonpath={.items[*].status.podIP}"];
    assert_eq!(
        installation.kubectl(&addresses).await,
        "192.0.2.1 192.0.2.1"
    );

    put_config_map(&installation, "b").await;
    until_custom_labels(
        &installation,
        json!({"config-map": "b", "host": "a", "init": "a"}),
    )
    .await;
    assert_eq!(installation.pods("worker").await, worker);

    // A viewer reaches the master through the kubelet's port-forward.
    let bind = [
        "create",
        "rolebinding",
        "ci",
        "--role=nodemark-viewer-login",
        VIEWER,
    ];
    installation.kubectl(&bind).await;
    let token = lab.kubectl(&["create", "token", "default"]).await;
    let plan = installation.admin_as(&token, &["plan"]).await.ok();
    assert!(plan.contains("0 of 1 nodes would change"), "{plan}");
    let pause = installation.admin_as(&token, &["pause"]).await;
    pause.fails(1, &["needs role nodemark-admin-login"]);

    // This replaces the master on the only node, whose ports it has, and the worker by one that does
    // not mount the whole host.
    let master = installation.pods("master").await;
    let changes = "--set-json=parallelism=3,worker.plugins=[],worker.customConfigMaps=[]";
    installation
        .helm(&[&release[..], &[changes]].concat())
        .await;
    installation.until_rolled_out().await;
    assert!(master.is_disjoint(&installation.pods("master").await));
    until_custom_labels(&installation, json!({"host": "a", "init": "a"})).await;
    set_policy("best-effort");
    until_topology_policy(&installation, "best-effort").await;
    installation.assert_nothing_forbidden();
}
