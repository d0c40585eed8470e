//! The ownership policy lets a real kubelet register and report.

use std::fs;

use serde_json::{Value, json};

use super::Installation;
use crate::{
    e2e::{ROOT, run},
    support::NODE,
};

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn a_kubelet_registers_and_updates_its_status_under_the_policy() {
    let installation = Installation::new("nodemark").await;
    let lab = &installation.lab;
    let key = "nfd.node.kubernetes.io/feature-labels";
    let listed = format!("{key}=x");
    installation
        .kubectl(&["annotate", "node", NODE, &listed])
        .await;

    // The lab's kubelet uses the admin's credential, so the policy is bound to the admin's group.
    let policy = fs::read_to_string(format!("{ROOT}/deploy/base/ownership-policy.yaml")).unwrap();
    let policy = policy.replace("'system:nodes'", "'system:masters'");
    lab.apply(&policy).await;
    installation
        .until("the policy is in force", async || {
            let mut kubectl = tokio::process::Command::new("kubectl");
            kubectl.env("KUBECONFIG", lab.cluster_file("kubeconfig"));
            kubectl.env("KUBECACHEDIR", lab.scratch.path());
            let unlist = format!("{key}-");
            kubectl.args(["annotate", "--dry-run=server", "node", NODE, &unlist]);
            run(&mut kubectl).await.stderr.contains("a node may not")
        })
        .await;

    let boot_id = async || lab.node().await["status"]["nodeInfo"]["bootID"].take();
    let real = boot_id().await;
    let wrong = json!({"status": {"nodeInfo": {"bootID": "wrong"}}}).to_string();
    installation
        .kubectl(&["patch", "node", NODE, "--subresource=status", "-p", &wrong])
        .await;
    installation
        .until("the kubelet has corrected its status", async || {
            boot_id().await == real
        })
        .await;
    assert_eq!(lab.node().await["metadata"]["annotations"][key], "x");

    installation.kubectl(&["delete", "node", NODE]).await;
    lab.restart_kubelet().await;
    installation
        .until("the kubelet has registered", async || {
            lab.get("/api/v1/nodes").await["items"][0] != Value::Null
        })
        .await;
    installation
        .kubectl(&["wait", "--for=condition=Ready", "node", NODE])
        .await;
}
