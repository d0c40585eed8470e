//! The CRD of rules as OpenShift's NFD Operator installs it, in which each rule has a namespace.

use serde_json::json;

use crate::support::{Cluster, Host, Master, Object, ROOT, feature};

#[tokio::test]
async fn rules_of_one_name_in_two_namespaces_both_apply() {
    let mut cluster = Cluster::acquire().await;
    cluster.discard_after_test();
    let crd = format!("{ROOT}/deploy/crds/nodefeaturerules.yaml");
    cluster.kubectl(&["delete", "-f", &crd]).await;
    let crd = std::fs::read_to_string(crd).unwrap();
    (cluster.apply(&crd.replace("scope: Cluster", "scope: Namespaced"))).await;
    let established = ["wait", "--for=condition=Established", "crd", "--all"];
    cluster.kubectl(&established).await;
    // This drops what kubectl has cached of the earlier CRD.
    cluster.kubectl(&["api-resources"]).await;
    let rules = |namespace: &str, value: &str| {
        let rules = format!("[{{name: r, labels: {{{namespace}: {value}}}}}]");
        let mut object = Object::rules("same", &rules).0;
        object["metadata"]["namespace"] = json!(namespace);
        object.to_string()
    };
    for namespace in ["default", "nodemark"] {
        cluster.apply(&rules(namespace, "a")).await;
    }
    let listed = cluster
        .kubectl(&["get", "nodefeaturerules", "-A", "-o=name"])
        .await;
    assert_eq!(listed.lines().count(), 2);

    let master = Master::start(&cluster, &[]).await;
    Host::new(&cluster, "n0")
        .await
        .report_only(&master, "")
        .await;
    cluster
        .until_label("n0", &feature("default"), Some("a"))
        .await;
    cluster.apply(&rules("default", "b")).await;
    cluster
        .until_label("n0", &feature("default"), Some("b"))
        .await;
    assert_eq!(cluster.labels("n0").await[&feature("nodemark")], "a");
}
