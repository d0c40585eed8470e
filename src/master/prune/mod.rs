//! Removes all that nodemark owns from every Node, with no master running.

pub mod topology;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::{Client, ResourceExt};

use super::cache::{NodeObject, find_node, reflector::Watched};
use crate::{
    api::cluster::{self, CallError, WriteRequest},
    queue::{RETRIES, retry_delay},
    rules::{
        filter::ItemKind,
        node::{self, NodeView, Tracking},
    },
};

const PAGE_SIZE: u32 = 500;
const PARALLELISM: usize = 10;

/// The result of pruning one Node.
pub struct PrunedNode {
    pub name: String,
    /// What was removed, or would have been: its kind, and its key.
    pub owned: Vec<(&'static str, String)>,
    pub error: Option<CallError>,
}

/// Prunes each Node on which nodemark owns anything, and calls `report` with the result. A Node
/// that fails does not stop the others.
pub async fn prune(
    client: &Client,
    instance: Option<&str>,
    dry_run: bool,
    mut report: impl FnMut(PrunedNode),
) -> Result<(), CallError> {
    let tracking = &Tracking::new(instance);
    let if_owned = |node: NodeObject| {
        let (name, view) = (node.name_any(), node.view());
        next_request(&name, &view, tracking)
            .is_some()
            .then_some((name, view))
    };
    // Every page is read before any write, since a continue token expires within minutes.
    let nodes = cluster::list_all(
        PAGE_SIZE,
        async |page| NodeObject::list(client, page).await,
        if_owned,
    )
    .await?;

    let prune = async |(name, view): (String, NodeView)| {
        let owned = |kind| {
            tracking
                .owned(&view, kind)
                .into_iter()
                .map(move |(key, _)| (kind, key))
                .filter(|(kind, key)| node::is_prunable(*kind, key))
        };
        let items = ItemKind::ALL
            .into_iter()
            .flat_map(owned)
            .map(|(kind, key)| (kind.name(), key));
        let conditions =
            node::owned_conditions(&view, tracking).map(|kind| ("condition", kind.into()));
        let owned = items.chain(conditions).collect();
        let error = if dry_run {
            None
        } else {
            prune_node(client, &name, view, tracking).await.err()
        };
        PrunedNode { name, owned, error }
    };
    let mut results = stream::iter(nodes).map(prune).buffered(PARALLELISM);
    while let Some(pruned) = results.next().await {
        report(pruned);
    }
    Ok(())
}

/// Patches one Node until nothing that nodemark owns is left on it.
async fn prune_node(
    client: &Client,
    name: &str,
    mut view: NodeView,
    tracking: &Tracking,
) -> Result<(), CallError> {
    // Beside the retries, up to four writes may be needed: one to `nodes`, one to `nodes/status`,
    // one for leftover tracking annotations, and one for conditions.
    let mut last_error =
        CallError::other("what is removed keeps coming back; stop the master first");
    for attempt in 0..=RETRIES + 4 {
        let Some(request) = next_request(name, &view, tracking) else {
            return Ok(());
        };
        match write(client, request).await {
            Ok(written) => view = written,
            Err(error) if error.is_gone() => return Ok(()),
            Err(error) if attempt >= RETRIES => return Err(error),
            Err(error) => {
                tokio::time::sleep(retry_delay(attempt, error.retry_after)).await;
                // No watch runs here, so the Node's newest version has to be fetched.
                match find_node(client, name).await {
                    Ok(Some(fresh)) => view = fresh,
                    Ok(None) => return Ok(()),
                    Err(_) => {}
                }
                last_error = error;
            }
        }
    }
    Err(last_error)
}

/// The next write that removes something of nodemark's, if anything is left.
fn next_request(name: &str, view: &NodeView, tracking: &Tracking) -> Option<WriteRequest> {
    let items = node::prune(view, tracking).map(|patch| (patch.endpoint, patch.body));
    let conditions = || node::condition_patch(view, &[], tracking, Timestamp::now());
    let (endpoint, body) = items.or_else(|| Some((node::Endpoint::Status, conditions()?)))?;
    Some(NodeObject::patch_request(name, endpoint, &body).1)
}

#[expect(
    clippy::disallowed_methods,
    reason = "no master runs, so there is no gate"
)]
async fn write(client: &Client, request: WriteRequest) -> Result<NodeView, CallError> {
    let written = cluster::write(client, request).await;
    written.map(|node: NodeObject| node.view())
}
