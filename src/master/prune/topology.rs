//! Deletes the objects that nodemark has written, with no master running.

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

/// Calls `report` with the name of each, and how it went. One that fails stops no other.
pub async fn prune(
    client: &Client,
    instance: Option<&str>,
    dry_run: bool,
    mut report: impl FnMut(&str, Result<(), CallError>),
) -> Result<(), CallError> {
    let api = Api::<NodeResourceTopology>::all(client.clone());
    let mut page = ListParams::default().limit(PAGE_SIZE);
    let mut ours = Vec::new();
    loop {
        let listed = match cluster::call(api.list_metadata(&page)).await {
            // There is no CRD.
            Err(error) if error.is_not_found() => return Ok(()),
            listed => listed?,
        };
        for object in listed.items {
            if object.annotations().get(PUBLISHER).map(String::as_str) == Some(publisher(instance))
            {
                ours.push((
                    object.name_any(),
                    object.resource_version().unwrap_or_default(),
                ));
            }
        }
        match listed.metadata.continue_.filter(|it| !it.is_empty()) {
            Some(token) => page.continue_token = Some(token),
            None => break,
        }
    }

    let remove = async |(name, version): (String, String)| {
        if dry_run {
            return (name, Ok(()));
        }
        let result = insist(client, &name, &version).await;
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
async fn insist(client: &Client, name: &str, version: &str) -> Result<(), CallError> {
    let mut errors = 0;
    loop {
        match cluster::write::<IgnoredAny>(client, delete_request(name, version))
            .await
            .map(drop)
        {
            Err(error) if error.is_not_found() => return Ok(()),
            // After a conflict the object may be someone else's.
            Err(error) if errors < RETRIES && !error.is_conflict() => {
                tokio::time::sleep(retry_delay(errors, error.retry_after)).await;
            }
            result => return result,
        }
        errors += 1;
    }
}
