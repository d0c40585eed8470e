//! The bare client, which is the baseline. It only sends precomputed JSON merge patches.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use nodemark::bench::Pairs;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::time::Instant;

use crate::{
    cluster::{Cluster, MERGE_PATCH},
    progress::Progress,
};

/// The master's default.
pub const PARALLELISM: usize = 10;

/// The fields of a Node's metadata that the benchmark uses.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    pub name: String,
    resource_version: String,
    #[serde(default)]
    pub labels: Pairs,
    #[serde(default)]
    annotations: Pairs,
}

#[derive(Deserialize)]
struct Object<T> {
    metadata: T,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Version {
    resource_version: String,
}

impl Node {
    /// This Node as it was before any master wrote to it.
    pub fn blank(&self) -> Self {
        let mut blank = self.clone();
        (blank.labels).retain(|key, _| !key.starts_with("feature.node.kubernetes.io/"));
        (blank.annotations).retain(|key, _| !key.starts_with("nfd.node.kubernetes.io/"));
        blank
    }

    fn patch_to(&self, other: &Self) -> Option<Vec<u8>> {
        let mut metadata = Map::new();
        for (field, changes) in [
            ("labels", changes(&self.labels, &other.labels)),
            (
                "annotations",
                changes(&self.annotations, &other.annotations),
            ),
        ] {
            if !changes.is_empty() {
                metadata.insert(field.into(), changes.into());
            }
        }
        (!metadata.is_empty()).then(|| {
            metadata.insert("resourceVersion".into(), json!(self.resource_version));
            json!({"metadata": metadata}).to_string().into_bytes()
        })
    }
}

fn changes(from: &Pairs, to: &Pairs) -> Map<String, Value> {
    let removed = from.keys().filter(|key| !to.contains_key(*key));
    let set = to
        .iter()
        .filter(|(key, value)| from.get(*key) != Some(value));
    (removed.map(|key| (key.clone(), Value::Null)))
        .chain(set.map(|(key, value)| (key.clone(), json!(value))))
        .collect()
}

/// Every Node, in name order.
pub async fn list(cluster: &Cluster) -> Result<Vec<Node>> {
    #[derive(Deserialize)]
    struct List {
        items: Vec<Object<Node>>,
    }
    let list: List = cluster.admin.get("/api/v1/nodes").await?;
    Ok(list.items.into_iter().map(|it| it.metadata).collect())
}

/// Patches `nodes` to match `wanted`, with as many requests as the master. Returns how long the
/// requests took.
pub async fn patch_all(
    cluster: &Cluster,
    progress: &Progress,
    what: &'static str,
    nodes: &mut [Node],
    wanted: &[Node],
) -> Result<Duration> {
    ensure!(nodes.len() == wanted.len(), "Nodes have come or gone");
    let mut patches = Vec::new();
    for (node, wanted) in nodes.iter_mut().zip(wanted) {
        let patch = node.patch_to(wanted);
        node.labels.clone_from(&wanted.labels);
        node.annotations.clone_from(&wanted.annotations);
        patches.extend(patch.map(|patch| (node, patch)));
    }
    progress.step(what, patches.len());
    let send = async |(node, patch): (&mut Node, Vec<u8>)| {
        let query = "fieldManager=nodemark&timeout=15s";
        let path = format!("/api/v1/nodes/{}?{query}", node.name);
        let reply = cluster.as_master.send("PATCH", &path, MERGE_PATCH, patch);
        let reply: Object<Version> = reply.await?;
        node.resource_version = reply.metadata.resource_version;
        progress.advance();
        anyhow::Ok(())
    };
    let started = Instant::now();
    let requests = stream::iter(patches).map(send);
    requests
        .buffer_unordered(PARALLELISM)
        .try_collect::<()>()
        .await?;
    Ok(started.elapsed())
}
