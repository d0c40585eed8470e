//! NFD's custom resources, and helpers that read their effect on a Node.

use std::{env, path::PathBuf};

use serde_json::{Value, json};

use super::{Cluster, ROOT, until_equal};

pub const NODE_NAME_LABEL: &str = "nfd.node.kubernetes.io/node-name";
const API: &str = "nfd.k8s-sigs.io/v1alpha1";

/// The folder of cases recorded from the programs that nodemark replaces.
pub fn cases() -> PathBuf {
    PathBuf::from(ROOT).join(env::var_os("NODEMARK_CASES").expect("NODEMARK_CASES is not set"))
}

pub fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

/// A NodeFeatureRule, NodeFeature or NodeFeatureGroup.
#[derive(Clone)]
pub struct Object(pub Value);

impl Object {
    pub fn rules(name: &str, rules: &str) -> Self {
        let (metadata, spec) = (json!({"name": name}), json!({"rules": yaml(rules)}));
        Self::new("NodeFeatureRule", &metadata, &spec)
    }

    pub fn features(namespace: &str, name: &str, node: &str, spec: &str) -> Self {
        let metadata =
            json!({"namespace": namespace, "name": name, "labels": {NODE_NAME_LABEL: node}});
        Self::new("NodeFeature", &metadata, &yaml(spec))
    }

    /// A NodeFeature as NFD's worker publishes it.
    pub fn nfd_report(namespace: &str, node: &str, spec: &str) -> Self {
        let mut object = Self::features(namespace, node, node, spec);
        object.0["metadata"]["annotations"] =
            json!({"nfd.node.kubernetes.io/worker.version": "v0.18.0"});
        object
    }

    pub fn group(namespace: &str, name: &str, rules: &str) -> Self {
        let metadata = json!({"namespace": namespace, "name": name});
        let spec = json!({"featureGroupRules": yaml(rules)});
        Self::new("NodeFeatureGroup", &metadata, &spec)
    }

    fn new(kind: &str, metadata: &Value, spec: &Value) -> Self {
        Self(json!({"apiVersion": API, "kind": kind, "metadata": metadata, "spec": spec}))
    }

    pub fn collection(&self) -> String {
        let plural = self.0["kind"].as_str().unwrap().to_lowercase() + "s";
        match self.0["metadata"]["namespace"].as_str() {
            Some(namespace) => format!("/apis/{API}/namespaces/{namespace}/{plural}"),
            None => format!("/apis/{API}/{plural}"),
        }
    }

    pub fn path(&self) -> String {
        let name = self.0["metadata"]["name"].as_str().unwrap();
        format!("{}/{name}", self.collection())
    }
}

impl Cluster {
    /// Creates or replaces the object, and creates its namespace if that is missing.
    pub async fn put(&self, object: &Object) {
        let mut body = object.0.clone();
        let (status, old) = self.request("GET", &object.path(), &Value::Null).await;
        if status == 200 {
            body["metadata"]["resourceVersion"] = old["metadata"]["resourceVersion"].clone();
            self.send("PUT", &object.path(), body).await;
            return;
        }
        if let Some(name) = body["metadata"].get("namespace") {
            let namespace = json!({"metadata": {"name": name}});
            self.request("POST", "/api/v1/namespaces", &namespace).await;
        }
        self.send("POST", &object.collection(), body).await;
    }

    pub async fn remove(&self, object: &Object) {
        self.send("DELETE", &object.path(), Value::Null).await;
    }

    pub async fn has(&self, object: &Object) -> bool {
        self.request("GET", &object.path(), &Value::Null).await.0 == 200
    }

    /// What a Node has beyond what [`Self::add_node`] gave it: `labels`, `annotations`, `capacity`,
    /// and `taints` as a sorted list of `key=value:Effect`.
    pub async fn node_state(&self, name: &str) -> Value {
        let node = self.node(name).await;
        let map = |value: &Value| value.as_object().cloned().unwrap_or_default();
        let mut labels = map(&node["metadata"]["labels"]);
        labels.remove("kubernetes.io/hostname");
        let taints = node["spec"]["taints"].as_array().into_iter().flatten();
        let mut taints: Vec<_> = taints
            .filter(|taint| taint["key"] != "node.kubernetes.io/not-ready")
            .map(|taint| {
                let field = |name| taint[name].as_str().unwrap_or_default();
                format!("{}={}:{}", field("key"), field("value"), field("effect"))
            })
            .collect();
        taints.sort();
        json!({
            "labels": labels,
            "annotations": map(&node["metadata"]["annotations"]),
            "taints": taints,
            "capacity": map(&node["status"]["capacity"]),
        })
    }

    /// Waits until one `part` of [`Self::node_state`] is exactly this YAML.
    pub async fn until_node_has(&self, node: &str, part: &str, expected: &str) {
        until_equal(
            &format!("the {part} of {node}"),
            &yaml(expected),
            async || self.node_state(node).await[part].take(),
        )
        .await;
    }

    /// Sets a resource's capacity, and how much of it is allocatable, as the kubelet does.
    pub async fn set_device_counts(
        &self,
        node: &str,
        resource: &str,
        capacity: u32,
        allocatable: u32,
    ) {
        let status = json!({
            "capacity": {resource: capacity.to_string()},
            "allocatable": {resource: allocatable.to_string()},
        });
        let path = format!("/api/v1/nodes/{node}/status");
        self.send("PATCH", &path, json!({"status": status})).await;
    }

    /// Adds a taint as another controller would: it reads the list, and writes it back with the
    /// `resourceVersion` that it read.
    pub async fn add_taint(&self, name: &str, taint: Value) {
        let node = self.node(name).await;
        let mut taints = node["spec"]["taints"].as_array().unwrap().clone();
        taints.push(taint);
        let metadata = json!({"resourceVersion": node["metadata"]["resourceVersion"]});
        let patch = json!({"metadata": metadata, "spec": {"taints": taints}});
        self.patch_node(name, patch).await;
    }
}
