//! `hand-back`: pauses the pool, and writes the master's view of each node as NodeFeatures.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use futures::future::join_all;
use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use serde::Serialize;
use tonic::Code;

use super::{
    Options, PARALLELISM, bridge,
    objects::{NfdClient, NodeFeatureRef},
};
use crate::{
    api::{
        cluster::{self, CallError},
        nfd::GFD_PREFIX,
        v1::{self, NodeSample},
    },
    cli::{
        admin::{
            session::{MasterRefusal, Session},
            show,
        },
        output::{self, Format},
    },
    features::GPU_FEATURE_SET,
    master::{NodeState, WorkerLink},
};

/// The command's result. `-o json` prints it as it is.
#[derive(Default, Serialize)]
struct StartSummary {
    /// How many nodes have had their NodeFeatures written.
    bridged: u32,
    /// The bridged nodes that may lose taints, annotations or resources, because their features are
    /// not all known and so the rules may not match.
    uncovered: NodeSample,
    failed: NodeSample,
}

pub async fn start(master: &mut Session, options: Options, format: Format) -> anyhow::Result<()> {
    let namespace = &options.nfd_namespace.context("give --nfd-namespace")?;
    let status = master.status().await?;
    ensure!(
        !status.shadow,
        "a master in shadow mode has taken nothing over; just uninstall it"
    );
    if status.rules_unknown {
        output::warn(
            "NodeFeatureRules or NodeFeatures were deleted with their CRD, or cannot be listed; restore them before NFD's master starts",
        );
    }
    let nfd = &NfdClient(master.cluster().await?);
    let existing = nfd.by_node().await?;
    check_namespace(nfd, namespace, &existing).await?;

    // The pause comes first. A key that the master wrote after we had read its Node would be in no
    // NodeFeature, and NFD would remove it.
    let request = v1::PauseRequest {
        reason: "handed back to NFD".into(),
        ..v1::PauseRequest::default()
    };
    master
        .call(request, async |client, request| client.pause(request).await)
        .await?;
    let list = master
        .read(v1::ListNodesRequest::default(), async |client, request| {
            client.list_nodes(request).await
        })
        .await?;

    let mut outcome = StartSummary::default();
    for batch in list.nodes.chunks(PARALLELISM) {
        let mut nodes = Vec::new();
        for summary in batch {
            nodes.extend(read_node(master, &summary.name).await?);
        }
        let writes = nodes.iter().map(|(summary, node)| {
            let existing = existing.get(&summary.name).map_or(&[][..], Vec::as_slice);
            write_node(nfd, namespace, &summary.name, node, existing)
        });
        for ((summary, node), written) in nodes.iter().zip(join_all(writes).await) {
            if let Err(error) = written {
                // The writes for the other nodes would be refused as well.
                ensure!(
                    !matches!(error.code, Some(401 | 403)),
                    "the pool is paused, but the NodeFeatures cannot be written: {error}"
                );
                output::warn(format!("cannot hand back {}: {error}", summary.name));
                outcome.failed.add(&summary.name);
                continue;
            }
            outcome.bridged += 1;
            if is_uncovered(summary, node) {
                outcome.uncovered.add(&summary.name);
            }
        }
    }

    let StartSummary {
        bridged,
        uncovered,
        failed,
    } = &outcome;
    let done = format!(
        "The pool is paused. Nodes bridged with temporary NodeFeatures in namespace {namespace}: {bridged}"
    );
    show(format, &outcome, &done)?;
    ensure!(
        failed.count == 0,
        "{failed} could not be handed back; run this again before NFD's master starts"
    );
    ensure!(
        uncovered.count == 0,
        "the features of {uncovered} are not all known, so only their labels are protected; start NFD's workers before its master, or it may remove their taints, annotations and resources"
    );
    Ok(())
}

/// Checks that `namespace` exists and is NFD's. In any other namespace, NFD's worker would never
/// replace a stand-in.
async fn check_namespace(
    nfd: &NfdClient,
    namespace: &str,
    existing: &BTreeMap<String, Vec<NodeFeatureRef>>,
) -> anyhow::Result<()> {
    let namespaces = Api::<Namespace>::all(nfd.0.clone());
    // An admin who may not read Namespaces learns of a wrong one when the writes fail.
    if let Ok(None) = cluster::call(namespaces.get_metadata_opt(namespace)).await {
        bail!("there is no namespace {namespace}; create it, or correct --nfd-namespace");
    }
    let mut nfd_objects = existing
        .values()
        .flatten()
        .filter(|entry| entry.is_from_nfd_worker || entry.role.is_some());
    if nfd_objects
        .clone()
        .all(|entry| entry.namespace != namespace)
        && let Some(entry) = nfd_objects.next()
    {
        bail!(
            "NFD's NodeFeatures are in namespace {}, not {namespace}; correct --nfd-namespace, or delete them if NFD is to move",
            entry.namespace
        );
    }
    Ok(())
}

/// Asks the master for one node. Returns `None` if there is no such Node.
async fn read_node(
    master: &mut Session,
    name: &str,
) -> anyhow::Result<Option<(v1::NodeSummary, v1::NodeDetail)>> {
    let request = v1::GetNodeRequest {
        name: name.into(),
        report_only: true,
    };
    let reply = master.read(request, async |client, request| {
        client.get_node(request).await
    });
    let is_gone = |refusal: &MasterRefusal| refusal.0.code() == Code::NotFound;
    match reply.await {
        Ok(mut node) => {
            let summary = node
                .summary
                .take()
                .filter(|it| it.state != NodeState::Unregistered.name());
            Ok(summary.map(|summary| (summary, node)))
        }
        Err(error) if error.downcast_ref().is_some_and(is_gone) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Writes one node's NodeFeatures. The bridge comes first, so that every label is accounted for if
/// NFD's master is running already.
async fn write_node(
    nfd: &NfdClient,
    namespace: &str,
    name: &str,
    node: &v1::NodeDetail,
    existing: &[NodeFeatureRef],
) -> Result<(), CallError> {
    nfd.put(namespace, bridge::bridge(name, node)).await?;
    if !node.features.is_empty() {
        nfd.put(namespace, bridge::stand_in(name, node)).await?;
    }
    // Our master has been ignoring the NodeFeature that GFD left behind. NFD's master would bring
    // its old labels back, so it is deleted.
    if node.features.contains_key(GPU_FEATURE_SET) {
        let is_gfds = |entry: &&NodeFeatureRef| entry.name.strip_prefix(GFD_PREFIX) == Some(name);
        for entry in existing.iter().filter(is_gfds) {
            nfd.delete(entry).await?;
        }
    }
    Ok(())
}

/// Whether the node has keys that only rules can give, and features that are not all known.
fn is_uncovered(summary: &v1::NodeSummary, node: &v1::NodeDetail) -> bool {
    let has_only_labels =
        node.annotations.is_empty() && node.resources.is_empty() && node.taints.is_empty();
    // A node that is both silent and failed is shown as failed.
    let is_silent = summary.state == NodeState::Silent.name()
        || (summary.state == NodeState::Failed.name() && summary.worker == WorkerLink::None.name());
    !has_only_labels && (is_silent || !node.unknown.is_empty())
}
