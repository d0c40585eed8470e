//! The role `nodemark-viewer-login`. Promise: whoever has only that can read, and change nothing.

use serde_json::{Value, json};
use tokio::process::Command;
use tonic::Code;

use crate::support::{Cluster, Host, Master, Object, Output, RawWorker, feature, run, until};

/// Someone whose kubeconfig has one role in namespace `nodemark`, and no other.
struct User<'a> {
    cluster: &'a Cluster,
    kubeconfig: String,
}

impl<'a> User<'a> {
    /// The user's ServiceAccount is named after the role, so a reused cluster may have it already.
    async fn with_role(cluster: &'a Cluster, role: &str) -> Self {
        let name = format!("holder-of-{role}");
        let manifest = format!(
            "---
{{apiVersion: v1, kind: ServiceAccount, metadata: {{name: {name}, namespace: nodemark}}}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{name: {name}, namespace: nodemark}}
roleRef: {{apiGroup: rbac.authorization.k8s.io, kind: Role, name: {role}}}
subjects: [{{kind: ServiceAccount, name: {name}, namespace: nodemark}}]"
        );
        cluster.apply(&manifest).await;
        Self {
            kubeconfig: cluster.kubeconfig_of(&name).await,
            cluster,
        }
    }

    async fn admin(&self, master: &Master, arguments: &[&str]) -> Output {
        let mut command = master.admin_command(arguments);
        run(command.env("KUBECONFIG", &self.kubeconfig)).await
    }

    async fn kubectl(&self, arguments: &[&str]) -> Output {
        let mut command = Command::new("kubectl");
        command
            .env("KUBECONFIG", &self.kubeconfig)
            .env("KUBECACHEDIR", self.cluster.scratch.path());
        run(command.arg("--namespace=nodemark").args(arguments)).await
    }

    /// The API server's answer to a port-forward. There is no such pod, so one that is allowed is
    /// "not found".
    async fn forward_to(&self, pod: &str) -> String {
        let path = format!("/api/v1/namespaces/nodemark/pods/{pod}/portforward");
        self.kubectl(&["get", "--raw", &path]).await.stderr
    }
}

#[tokio::test]
async fn a_viewer_runs_every_command_that_reads_and_none_that_changes() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let viewer = User::with_role(&cluster, "nodemark-viewer-login").await;
    let host = Host::new(&cluster, "n0").await;
    host.report_only(&master, "seen").await;
    until("the role applies", async || {
        viewer.admin(&master, &["status", "--wait"]).await.code == 0
    })
    .await;

    let rule = Object::rules("proposed", "[{name: r, labels: {planned: x}}]");
    let rule = cluster.file("rule.json", &rule.0.to_string());
    for (command, expected) in [
        (&["plan", "-f", &rule][..], "planned"),
        (&["nodes"], "n0"),
        (&["node", "n0"], "seen"),
        (&["explain", "n0", &feature("seen")], "seen"),
        (&["gpu", "list", "-o", "json"], "gpus"),
    ] {
        let printed = viewer.admin(&master, command).await.ok();
        assert!(printed.contains(expected), "{command:?}: {printed}");
    }
    for command in [
        &["pause"][..],
        &["resume"],
        &["resize", "1"],
        &["approve", "--all"],
        &["requeue"],
        &["forget", "n0"],
        &["gpu", "cordon", "n0", "GPU-1"],
        &["gpu", "uncordon", "n0", "GPU-1"],
    ] {
        let refusal = viewer.admin(&master, command).await;
        refusal.fails(1, &["PermissionDenied", "needs role nodemark-admin-login"]);
    }
    // An account that is asked for by name is not replaced by another.
    let as_admin = ["status", "--service-account=nodemark-admin"];
    (viewer.admin(&master, &as_admin).await).fails(1, &["cannot mint", "nodemark-admin-login"]);
    assert_eq!(master.status().await["paused"], false);

    let admin = User::with_role(&cluster, "nodemark-admin-login").await;
    until("an admin can pause", async || {
        admin.admin(&master, &["pause"]).await.code == 0
    })
    .await;
    let status = viewer
        .admin(&master, &["status", "-o", "json"])
        .await
        .json();
    assert_eq!(status["paused"], true);

    let nobody = User::with_role(&cluster, "absent").await;
    (nobody.admin(&master, &["status"]).await).fails(1, &["cannot mint", "nodemark-viewer-login"]);
}

#[tokio::test]
async fn a_viewer_gets_no_other_identity_and_forwards_a_port_only_to_a_master() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    cluster.add_node("n0").await;
    let admin = User::with_role(&cluster, "nodemark-admin-login").await;
    let viewer = User::with_role(&cluster, "nodemark-viewer-login").await;
    until("the policy applies", async || {
        let answer = viewer.forward_to("nodemark-worker-abcde").await;
        answer.contains("may forward a port only to a master")
    })
    .await;
    for (user, pod) in [
        (&viewer, "nodemark-master-1-abcde"),
        (&admin, "nodemark-worker-abcde"),
    ] {
        let answer = user.forward_to(pod).await;
        assert!(answer.contains("not found"), "{answer}");
    }

    for account in ["nodemark-admin", "nodemark-worker", "nodemark-master"] {
        let refusal = viewer.kubectl(&["create", "token", account]).await;
        refusal.fails(1, &["forbidden"]);
    }
    let mint = ["create", "token", "nodemark-viewer", "--audience=nodemark"];
    let to_node = ["--bound-object-kind=Node", "--bound-object-name=n0"];
    let token = viewer.kubectl(&[&mint[..], &to_node].concat()).await.ok();
    let stream = RawWorker::connect(master.channel().await, "n0", token.trim()).await;
    assert_eq!(stream.err().unwrap().code(), Code::PermissionDenied);

    // At the API server, the account whose token a viewer can mint adds only `get` on `pool`.
    let rules_of = async |account: &str| {
        let user = User {
            kubeconfig: cluster.kubeconfig_of(account).await,
            cluster: &cluster,
        };
        let review = json!({
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectRulesReview",
            "spec": {"namespace": "nodemark"},
        });
        let file = cluster.file("review.json", &review.to_string());
        let create = ["create", "--validate=false", "-o=json", "-f", &file];
        let mut review = user.kubectl(&create).await.json();
        serde_json::from_value::<Vec<Value>>(review["status"]["resourceRules"].take()).unwrap()
    };
    let (mut added, anyones) =
        tokio::join!(rules_of("nodemark-viewer"), rules_of("nodemark-worker"));
    added.retain(|rule| !anyones.contains(rule));
    let pool = json!({"apiGroups": ["nodemark.io"], "resources": ["pool"], "verbs": ["get"]});
    assert_eq!(added, [pool]);
}
