//! An uninstall never deletes users' objects, and an upgrade never orphans what is on the Nodes.

use serde_json::Value;

use super::chart::{CHART, tool};
use crate::support::{Cluster, Object, Output, ROOT, run, until};

const RULES_CRD: &str = "crd/nodefeaturerules.nfd.k8s-sigs.io";
const MASTER: &str = "/apis/apps/v1/namespaces/nodemark/deployments/nodemark-master";

/// Unlike [`Cluster::kubectl`], this may fail.
async fn kubectl(cluster: &Cluster, arguments: &[&str]) -> Output {
    let mut kubectl = tokio::process::Command::new("kubectl");
    kubectl.env("KUBECONFIG", cluster.kubeconfig());
    kubectl.env("KUBECACHEDIR", cluster.scratch.path());
    run(kubectl.args(arguments)).await
}

/// Creates a rule, and a NodeFeature and a group in nodemark's own namespace.
async fn add_users_objects(cluster: &Cluster) -> [Object; 3] {
    let objects = [
        Object::rules("mine", "[]"),
        Object::features("nodemark", "mine", "n0", "{}"),
        Object::group("nodemark", "mine", "[]"),
    ];
    for object in &objects {
        cluster.put(object).await;
    }
    objects
}

/// Asserts that the objects exist, and that no CRD or namespace is terminating, which would delete
/// them a moment later.
async fn assert_kept(cluster: &Cluster, objects: &[Object]) {
    let deleted = "-o=jsonpath={.items[*].metadata.deletionTimestamp}";
    let deleted = cluster.kubectl(&["get", "crds,namespaces", deleted]).await;
    assert_eq!(deleted, "");
    assert_eq!(crds(cluster).await.len(), 6);
    for object in objects {
        assert!(cluster.has(object).await, "{}", object.path());
    }
}

async fn crds(cluster: &Cluster) -> Vec<String> {
    let names = cluster.kubectl(&["get", "crds", "-o=name"]).await;
    names.lines().map(Into::into).collect()
}

async fn is_installed(cluster: &Cluster) -> bool {
    cluster.request("GET", MASTER, &Value::Null).await.0 == 200
}

async fn may_delete(cluster: &Cluster, object: &str) -> bool {
    let delete = ["delete", "--dry-run=server", object];
    kubectl(cluster, &delete).await.code == 0
}

async fn until_protected(cluster: &Cluster, expected: bool) {
    until("the API server has the policy's state", async || {
        may_delete(cluster, RULES_CRD).await != expected
    })
    .await;
}

/// A cluster without nodemark's accounts and roles, since Helm refuses to adopt existing objects.
async fn cluster_for_helm() -> Cluster {
    let mut cluster = Cluster::acquire().await;
    cluster.discard_after_test();
    let base = format!("{ROOT}/deploy/base");
    let delete = ["delete", "--ignore-not-found", "-k", &base];
    cluster.kubectl(&delete).await;
    cluster
}

async fn helm(cluster: &Cluster, arguments: &[&str]) -> Output {
    let mut helm = tool("helm", arguments);
    helm.arg("--namespace=nodemark")
        .env("KUBECONFIG", cluster.kubeconfig())
        .env("KUBECACHEDIR", cluster.scratch.path());
    run(&mut helm).await
}

#[tokio::test]
async fn deleting_what_kustomize_installed_keeps_users_objects_until_that_is_allowed() {
    let mut cluster = Cluster::acquire().await;
    cluster.discard_after_test();
    let folder = |name| format!("{ROOT}/deploy/{name}");
    let objects = add_users_objects(&cluster).await;
    cluster.kubectl(&["apply", "-k", &folder("")]).await;
    until_protected(&cluster, true).await;
    cluster.kubectl(&["create", "namespace", "other"]).await;
    assert!(may_delete(&cluster, "namespace/other").await);

    cluster.kubectl(&["delete", "-k", &folder("base")]).await;
    assert!(!is_installed(&cluster).await);
    assert_kept(&cluster, &objects).await;

    // The first of these deletions includes the policy itself, which must still refuse the later
    // ones.
    cluster.kubectl(&["apply", "-k", &folder("")]).await;
    assert!(is_installed(&cluster).await);
    for name in ["", "", "crds", "rbac"] {
        let output = kubectl(&cluster, &["delete", "-k", &folder(name)]).await;
        let is_explained = output.stderr.contains("nodemark.io/allow-delete=true");
        assert!(output.code == 1 && is_explained, "{output:?}");
        assert!(!is_installed(&cluster).await);
        assert_kept(&cluster, &objects).await;
    }
    let policy = "validatingadmissionpolicy/nodemark-deletion";
    let binding = "validatingadmissionpolicybinding/nodemark-deletion";
    cluster.kubectl(&["get", policy, binding]).await;
    cluster.kubectl(&["apply", "-k", &folder("")]).await;
    assert!(is_installed(&cluster).await);

    let allow = ["annotate", RULES_CRD, "nodemark.io/allow-delete=true"];
    cluster.kubectl(&allow).await;
    cluster.kubectl(&["delete", RULES_CRD]).await;
    assert!(!cluster.has(&objects[0]).await);

    // These are the commands that docs/install.md gives for removing the rest.
    let release = r#"--patch={"metadata":{"finalizers":null}}"#;
    let patch = ["patch", policy, binding, "--type=merge", release];
    cluster.kubectl(&patch).await;
    let delete = ["delete", "--ignore-not-found", policy, binding];
    cluster.kubectl(&delete).await;
    until("the policy is gone", async || {
        may_delete(&cluster, "namespace/nodemark").await
    })
    .await;
    let delete = ["delete", "--ignore-not-found", "--wait=false", "-k"];
    cluster
        .kubectl(&[&delete[..], &[&folder("")]].concat())
        .await;
    until("the CRDs are gone", async || {
        crds(&cluster).await.is_empty()
    })
    .await;
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn a_release_protects_crds_that_it_did_not_install_and_uninstall_keeps_them() {
    let cluster = cluster_for_helm().await;
    let objects = add_users_objects(&cluster).await;
    let install = ["install", "nodemark", CHART, "--skip-crds"];
    helm(&cluster, &install).await.ok();
    until_protected(&cluster, true).await;
    for crd in crds(&cluster).await {
        assert!(!may_delete(&cluster, &crd).await, "{crd}");
    }

    helm(&cluster, &["uninstall", "nodemark"]).await.ok();
    assert!(!is_installed(&cluster).await);
    assert_kept(&cluster, &objects).await;
    until_protected(&cluster, false).await;
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn an_upgrade_may_change_the_instance_only_in_shadow_mode() {
    let cluster = cluster_for_helm().await;
    let upgrade = async |values: &str| {
        let fixed = ["upgrade", "--install", "nodemark", CHART, "--skip-crds"];
        helm(&cluster, &[&fixed[..], &["--set", values]].concat()).await
    };
    upgrade("shadow=true,instance=green").await.ok();
    upgrade("instance=blue").await.ok();
    upgrade("instance=blue,parallelism=3").await.ok();
    let before = cluster.get(MASTER).await;
    // The second upgrade omits the value, which resets it.
    for values in ["instance=green", "parallelism=4"] {
        let output = upgrade(values).await;
        let is_explained = (output.stderr).contains(r#"instance cannot change from "blue""#);
        assert!(output.code == 1 && is_explained, "{output:?}");
    }
    assert_eq!(cluster.get(MASTER).await, before);
}
