//! Imitates the writes of NFD's master and worker, and of GPU Feature Discovery (GFD), at moments
//! that the test chooses. Their features and labels come from nodemark's offline commands.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::support::{Cluster, Host, NODE_NAME_LABEL, Object, feature, nodemark, run};

pub const NAMESPACE: &str = "gpu-operator";
const API: &str = "/apis/nfd.k8s-sigs.io/v1alpha1";

async fn offline(host: &Host, arguments: &[&str]) -> Value {
    let mut command = nodemark(arguments);
    command.arg("--host-root").arg(&host.root);
    command.arg("--config").arg(host.root.join("worker.yaml"));
    run(command.args(["--node-name", &host.name, "-o", "json"]))
        .await
        .json()
}

/// Publishes the NodeFeature of NFD's worker. Like GFD, it replaces any object of the same name.
pub async fn worker(cluster: &Cluster, host: &Host) -> Object {
    let spec = json!({
        "features": offline(host, &["features", "--plugins=none"]).await,
        "labels": offline(host, &["labels", "--plugins=none"]).await,
    });
    let object = Object::nfd_report(NAMESPACE, &host.name, &spec.to_string());
    cluster.put(&object).await;
    object
}

pub async fn gfd(cluster: &Cluster, host: &Host) -> Object {
    let mut labels = offline(host, &["labels"]).await;
    (labels.as_object_mut().unwrap()).retain(|key, _| key.starts_with("nvidia.com/"));
    labels["nvidia.com/gfd.timestamp"] = "1700000000".into();
    let (name, spec) = (
        format!("nvidia-features-for-{}", host.name),
        json!({"labels": labels}),
    );
    let object = Object::features(NAMESPACE, &name, &host.name, &spec.to_string());
    cluster.put(&object).await;
    object
}

/// Updates the Node's labels and annotations once, and removes those that no NodeFeature or rule
/// gives.
pub async fn master(cluster: &Cluster, name: &str) {
    let items = async |path: String| cluster.get(&path).await["items"].take();
    let list = |file, items| {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
        cluster.file(file, &list.to_string())
    };
    let selector = format!("labelSelector={NODE_NAME_LABEL}%3D{name}");
    let mut objects = items(format!("{API}/nodefeatures?{selector}")).await;
    let nothing = Object::features(NAMESPACE, "nothing", name, "{}");
    objects.as_array_mut().unwrap().push(nothing.0);
    // The offline command would sort an object with the annotation of NFD's worker first, and skip
    // one with the label of a hand-back. NFD sorts by name alone, and skips none.
    for object in objects.as_array_mut().unwrap() {
        object["metadata"]["annotations"] = json!({});
        object["metadata"]["labels"] = json!({NODE_NAME_LABEL: name});
    }
    let rules = items(format!("{API}/nodefeaturerules")).await;
    let (objects, rules) = (list("objects.json", objects), list("rules.json", rules));
    let mut command = nodemark(&["labels", "--from", &objects, "--rules", &rules]);
    let explained = run(command.args(["-o", "json", "--explain"])).await.json();

    let node = cluster.node(name).await;
    let mut metadata = json!({"labels": {}, "annotations": {}});
    for (kind, field) in [("label", "labels"), ("annotation", "annotations")] {
        let tracking = format!("nfd.node.kubernetes.io/feature-{field}");
        let tracked = node["metadata"]["annotations"][&tracking].as_str();
        for key in tracked.into_iter().flat_map(|list| list.split(',')) {
            let key = if key.contains('/') {
                key.into()
            } else {
                feature(key)
            };
            metadata[field][key] = Value::Null;
        }
        let items = explained["items"].as_array().unwrap().iter();
        let wanted: BTreeMap<_, _> = items
            .filter(|item| item["kind"] == kind)
            .filter_map(|item| Some((item["key"].as_str()?, item["wanted"].as_str()?)))
            .collect();
        let mut keys = Vec::new();
        for (key, value) in wanted {
            metadata[field][key] = value.into();
            keys.push(key.trim_start_matches("feature.node.kubernetes.io/"));
        }
        keys.sort_unstable();
        metadata["annotations"][tracking] = json!((!keys.is_empty()).then(|| keys.join(",")));
    }
    cluster
        .patch_node(name, json!({"metadata": metadata}))
        .await;
}
