//! Deletes the `NodeResourceTopology` objects that nodemark has published, with no master running.

use futures::{StreamExt, stream};
use kube::{Api, Client, ResourceExt, api::ListParams};
use serde::de::IgnoredAny;

use super::{PAGE_SIZE, PARALLELISM};
use crate::{
    api::{
        cluster::{self, CallError},
        topology::NodeResourceTopology,
    },
    master::{
        cache::topology::{PUBLISHER, publisher},
        controllers::topology::delete_request,
    },
    queue::{RETRIES, retry_delay},
};

/// Deletes each object that `instance` has published, and calls `report` with its name and the
/// result. One that fails does not stop the others.
pub async fn prune(
    client: &Client,
    instance: Option<&str>,
    dry_run: bool,
    mut report: impl FnMut(&str, Result<(), CallError>),
) -> Result<(), CallError> {
    let api = Api::<NodeResourceTopology>::all(client.clone());
    let list_page = async |page: &ListParams| api.list_metadata(page).await;
    let listed = cluster::list_all(PAGE_SIZE, list_page, |object| {
        let is_ours = object.annotations().get(PUBLISHER)? == publisher(instance);
        let version = object.resource_version().unwrap_or_default();
        is_ours.then(|| (object.name_any(), version))
    });
    let ours = match listed.await {
        // The CRD is not installed.
        Err(error) if error.is_not_found() => return Ok(()),
        listed => listed?,
    };

    let remove = async |(name, version): (String, String)| {
        if dry_run {
            return (name, Ok(()));
        }
        let result = delete_with_retries(client, &name, &version).await;
        (name, result)
    };
    let mut results = stream::iter(ours).map(remove).buffered(PARALLELISM);
    while let Some((name, result)) = results.next().await {
        report(&name, result);
    }
    Ok(())
}

#[expect(
    clippy::disallowed_methods,
    reason = "no master runs, so there is no gate"
)]
async fn delete_with_retries(client: &Client, name: &str, version: &str) -> Result<(), CallError> {
    let delete = async || match cluster::write(client, delete_request(name, version)).await {
        Err(error) if !error.is_not_found() => Err(error),
        Ok(IgnoredAny) | Err(_) => Ok(()),
    };
    for attempt in 0..RETRIES {
        match delete().await {
            // A conflict is not retried: the object has changed, and may be someone else's now.
            Err(error) if !error.is_conflict() => {
                tokio::time::sleep(retry_delay(attempt, error.retry_after)).await;
            }
            result => return result,
        }
    }
    delete().await
}
