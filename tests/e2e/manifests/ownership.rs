//! The admission policy that keeps a node from editing the record of what nodemark owns.

use http::{Request, request::Builder};
use kube::{Client, config::Kubeconfig};
use serde_json::{Map, Value, json};

use super::{find, render};
use crate::support::{Cluster, ROOT, until};

const KEYS: [&str; 6] = [
    "nfd.node.kubernetes.io/feature-labels",
    "nfd.node.kubernetes.io/feature-annotations",
    "nfd.node.kubernetes.io/extended-resources",
    "nfd.node.kubernetes.io/taints",
    "nodemark.io/workerless",
    "nodemark.io/taken-over",
];
const NO_SUBRESOURCE: &str = "";
const STATUS: &str = "/status";

/// The error is the API server's message.
type Admission = Result<(), String>;

/// Sends a request as the kubelet of `node`. Callers use dry runs, which admission treats like any
/// other request.
async fn as_kubelet(cluster: &Cluster, node: &str, request: Builder, body: Value) -> Admission {
    let client = Client::try_from(Kubeconfig::read_from(cluster.kubeconfig()).unwrap()).unwrap();
    let request = request
        .header("impersonate-user", format!("system:node:{node}"))
        .header("impersonate-group", "system:nodes")
        .body(body.to_string().into_bytes());
    let answer = client.request_text(request.unwrap()).await;
    answer.map(drop).map_err(|error| error.to_string())
}

async fn patch(cluster: &Cluster, node: &str, endpoint: &str, patch: Value) -> Admission {
    let request = Request::patch(format!("/api/v1/nodes/{node}{endpoint}?dryRun=All"))
        .header("content-type", "application/merge-patch+json");
    as_kubelet(cluster, node, request, patch).await
}

async fn register(cluster: &Cluster, annotations: Value) -> Admission {
    let request =
        Request::post("/api/v1/nodes?dryRun=All").header("content-type", "application/json");
    let node = json!({"metadata": {"name": "new", "annotations": annotations}});
    as_kubelet(cluster, "new", request, node).await
}

fn annotate(annotations: impl Into<Value>) -> Value {
    json!({"metadata": {"annotations": annotations.into()}})
}

/// Tries each way for a kubelet to add, change or remove `key`. Node `listed` has that annotation,
/// and Node `bare` does not.
async fn edits(cluster: &Cluster, key: &str) -> Vec<Admission> {
    let mut answers = vec![register(cluster, json!({key: "quarantine"})).await];
    for endpoint in [NO_SUBRESOURCE, STATUS] {
        for (node, annotations) in [
            ("bare", json!({key: ""})),
            ("listed", json!({key: "quarantine"})),
            ("listed", json!({key: null})),
            ("listed", Value::Null),
        ] {
            answers.push(patch(cluster, node, endpoint, annotate(annotations)).await);
        }
    }
    answers
}

#[tokio::test]
async fn a_node_cannot_edit_the_ownership_annotations_until_the_policy_is_gone() {
    let mut cluster = Cluster::acquire().await;
    cluster.discard_after_test();
    let policy = format!("{ROOT}/deploy/base/ownership-policy.yaml");
    cluster.kubectl(&["apply", "-f", &policy]).await;
    let may_register_with = async |key: &str| register(&cluster, json!({key: "x"})).await.is_ok();
    until("the policy is in force", async || {
        !may_register_with(KEYS[0]).await
    })
    .await;

    // Anyone who is not a node may write these annotations, as NFD's master does.
    let keys = ["", "blue.a."].map(|instance| KEYS.map(|key| format!("{instance}{key}")));
    let keys = keys.as_flattened();
    let listed: Map<_, _> = keys.iter().map(|key| (key.clone(), "x".into())).collect();
    cluster.add_node("bare").await;
    cluster.add_node("listed").await;
    cluster.patch_node("listed", annotate(listed)).await;

    let denied = |answer: Admission| {
        let message = answer.unwrap_err();
        assert!(message.contains("a node may not"), "{message}");
    };
    for key in keys {
        denied(register(&cluster, json!({key: "x"})).await);
    }
    edits(&cluster, KEYS[3]).await.into_iter().for_each(denied);

    // A kubelet's real writes are admitted, and so are keys that only resemble ours.
    let others = json!({
        "volumes.kubernetes.io/controller-managed-attach-detach": "true",
        "nfd.node.kubernetes.io/taints-2": "x",
        "my-nodemark.io/workerless": "x",
    });
    register(&cluster, Value::Null).await.unwrap();
    register(&cluster, others.clone()).await.unwrap();
    let heartbeat = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    for node in ["bare", "listed"] {
        patch(&cluster, node, STATUS, heartbeat.clone())
            .await
            .unwrap();
        let others = annotate(others.clone());
        patch(&cluster, node, NO_SUBRESOURCE, others).await.unwrap();
    }
    // A heartbeat is admitted even if the Node has nearly the maximum of 256 KiB of annotations.
    let many: Map<_, _> = (0..50_000).map(|n| (n.to_string(), "".into())).collect();
    cluster.patch_node("bare", annotate(many)).await;
    patch(&cluster, "bare", STATUS, heartbeat).await.unwrap();
    cluster.delete_node("bare").await;
    cluster.add_node("bare").await;

    cluster.kubectl(&["delete", "-f", &policy]).await;
    until("the policy is gone", async || {
        may_register_with(KEYS[0]).await
    })
    .await;
    for answer in edits(&cluster, KEYS[3]).await {
        answer.unwrap();
    }
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn the_policies_are_on_unless_turned_off_or_in_a_shadow() {
    for (values, expected) in [
        // The values are null after `helm upgrade --reuse-values` from a release that lacks them.
        ("protectOwnership=null,protectCrds=null", [true, true]),
        ("protectOwnership=false", [false, true]),
        ("protectCrds=false", [true, false]),
        ("shadow=true", [false, false]),
    ] {
        let objects = render(&["--set", values]).await;
        for kind in [
            "ValidatingAdmissionPolicy",
            "ValidatingAdmissionPolicyBinding",
        ] {
            let found = ["nodemark-ownership", "nodemark-deletion"]
                .map(|name| find(&objects, kind, name).is_some());
            assert_eq!(found, expected, "{values}");
        }
    }
}
