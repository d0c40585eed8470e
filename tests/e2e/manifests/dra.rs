//! What the chart adds for DRA, and what that lets a worker do.

use serde_json::{Value, json};

use super::{
    DRA,
    chart::{CHART, tool},
    find, items, pod, render,
};
use crate::support::{Cluster, run, until};

fn slice(name: &str, driver: &str, pool: &str, node: Option<&str>) -> Value {
    let pool = json!({"name": pool, "generation": 1, "resourceSliceCount": 1});
    let spec = json!({"driver": driver, "pool": pool, "nodeName": node, "allNodes": node.is_none().then_some(true)});
    json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": name}, "spec": spec})
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn workers_reach_the_api_server_only_with_dra_on() {
    for (values, is_on) in [(&[][..], false), (&[DRA], true)] {
        let objects = render(
            &[
                values,
                &["--set=networkPolicy.enabled=true,worker.kubeletDir=/k"],
            ]
            .concat(),
        )
        .await;
        for (kind, name) in [
            ("ClusterRoleBinding", "nodemark-dra"),
            ("DeviceClass", "mig.nvidia.com"),
        ] {
            assert_eq!(find(&objects, kind, name).is_some(), is_on);
        }
        let worker = pod(&objects, "DaemonSet", "nodemark-worker");
        assert_eq!(worker["automountServiceAccountToken"], is_on);
        let mut mounts = items(&worker["containers"][0]["volumeMounts"]);
        assert_eq!(
            mounts.find(|it| it["name"] == "kubelet").unwrap()["readOnly"],
            !is_on
        );
        let egress = find(&objects, "NetworkPolicy", "nodemark-worker").unwrap()["spec"]["egress"]
            .to_string();
        assert_eq!(egress.contains("6443"), is_on);
    }
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn a_release_whose_kubelet_hangs_on_an_idle_driver_is_refused() {
    for (version, code) in [("1.34.1", 1), ("v1.34.2-gke.100", 0)] {
        let output = run(&mut tool(
            "helm",
            &["template", CHART, DRA, "--kube-version", version],
        ))
        .await;
        assert_eq!(
            (output.code, output.stderr.contains("1.34.2")),
            (code, code == 1),
            "{version}"
        );
    }
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn a_worker_may_write_only_its_own_nodes_slices() {
    let mut cluster = Cluster::acquire().await;
    cluster.discard_after_test();
    let mut objects = render(&[DRA]).await;
    objects.retain(|it| it["metadata"]["name"] == "nodemark-dra");
    cluster
        .apply(&json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string())
        .await;
    cluster
        .apply(&slice("other", "gpu.nvidia.com", "b", Some("b")).to_string())
        .await;
    cluster.add_node("a").await;
    let bound = json!({"audiences": [], "boundObjectRef": {"apiVersion": "v1", "kind": "Node", "name": "a"}});
    let own = cluster.token("nodemark-worker", bound).await;
    let unbound = cluster
        .token("nodemark-worker", json!({"audiences": []}))
        .await;
    let may = async |token: &str, verb: &str, slice: Value| {
        let file = cluster.file("slice.json", &slice.to_string());
        let mut kubectl = tool(
            "kubectl",
            &[verb, "--dry-run=server", "--token", token, "-f", &file],
        );
        kubectl
            .env("KUBECONFIG", cluster.kubeconfig())
            .env("KUBECACHEDIR", format!("{file}.cache"));
        let output = run(&mut kubectl).await;
        assert!(
            output.code == 0 || output.stderr.contains("Forbidden"),
            "{output:?}"
        );
        output.code == 0
    };
    let new = |driver, pool, node| slice("new", driver, pool, node);
    let good = new("gpu.nvidia.com", "a", Some("a"));
    until("the role and the policy are in force", async || {
        may(&own, "create", good.clone()).await && !may(&unbound, "create", good.clone()).await
    })
    .await;
    for (verb, slice) in [
        ("create", new("gpu.nvidia.com", "b", Some("b"))),
        ("create", new("gpu.nvidia.com", "b", Some("a"))),
        ("create", new("gpu.nvidia.com", "a", None)),
        ("create", new("nic.example.com", "a", Some("a"))),
        ("delete", slice("other", "gpu.nvidia.com", "b", Some("b"))),
    ] {
        assert!(!may(&own, verb, slice.clone()).await, "{verb} {slice}");
    }
}
