//! Refuses a prune whose removals something else would undo, so that labels would go and come back.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client, ResourceExt, api::ListParams};
use tokio::time::{Instant, sleep};

use crate::{
    api::{
        cluster::{self, CallError},
        leader::{LeaseHolder, lease_name},
        nfd::{HAND_BACK_LABEL, NodeFeature},
    },
    cli::output,
    text,
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long masters get to stop, as they do during an uninstall.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// A standby takes a released Lease, and a leader recreates a deleted one, sooner than this.
const TAKEOVER_TIME: Duration = Duration::from_secs(3);

/// Fails during a hand-back, since NFD is then taking over the keys that nodemark owned.
pub async fn ensure_no_hand_back(client: &Client) -> anyhow::Result<()> {
    let api = Api::<NodeFeature>::all(client.clone());
    let filter = ListParams::default().labels(HAND_BACK_LABEL).limit(1);
    match cluster::call(api.list_metadata(&filter)).await {
        Ok(listed) => ensure!(
            listed.items.is_empty(),
            "nothing was removed: the cluster is being handed back to NFD, which needs these labels. \
             To prune all the same, first run `kubectl delete nodefeatures -A -l {HAND_BACK_LABEL}`"
        ),
        // The CRD is not installed.
        Err(error) if error.is_not_found() => {}
        Err(error) => bail!("nothing was removed: cannot list the NodeFeatures ({error})"),
    }
    Ok(())
}

/// Returns once no master holds the Lease of `instance`, and fails if one goes on renewing it.
///
/// No clocks are compared: a Lease has expired when it is seen unchanged for its whole duration.
pub async fn wait_for_masters_to_stop(
    client: &Client,
    namespace: &str,
    instance: Option<&str>,
) -> anyhow::Result<()> {
    let name = lease_name(instance);
    let read = async || {
        let leases = find_leases(client, namespace, &name).await;
        leases.with_context(|| format!("nothing was removed: cannot read Lease {name}"))
    };
    let mut leases = read().await?;
    if let Some(holder) = describe_holder(&leases) {
        output::warn(format!("{holder}; waiting for it to stop"));
    }
    let start = Instant::now();
    let mut last_change = start;
    loop {
        sleep(POLL_INTERVAL).await;
        let read_at = Instant::now();
        let newer = read().await?;
        if (newer.iter().map(|it| &it.spec)).eq(leases.iter().map(|it| &it.spec)) {
            if read_at - last_change >= quiet_period(&leases) {
                return Ok(());
            }
            continue;
        }
        (leases, last_change) = (newer, Instant::now());
        if let Some(holder) = describe_holder(&leases)
            && start.elapsed() >= STOP_TIMEOUT
        {
            bail!(
                "nothing was removed: {holder}, and would put everything back. \
                 Uninstall nodemark or scale its masters to 0, and run this again"
            );
        }
    }
}

/// Finds the Leases called `name`. It looks in every namespace if that is allowed, so that a
/// forgotten `--namespace` hides no master.
async fn find_leases(
    client: &Client,
    namespace: &str,
    name: &str,
) -> Result<Vec<Lease>, CallError> {
    let named = ListParams::default().fields(&format!("metadata.name={name}"));
    match cluster::call(Api::<Lease>::all(client.clone()).list(&named)).await {
        Err(error) if error.code == Some(403) => {
            let api = Api::<Lease>::namespaced(client.clone(), namespace);
            cluster::call(api.get_opt(name)).await.map(Vec::from_iter)
        }
        listed => listed.map(|list| list.items),
    }
}

fn describe_holder(leases: &[Lease]) -> Option<String> {
    leases.iter().find_map(|lease| {
        Some(format!(
            "master {} holds Lease {}/{}",
            text::escape(LeaseHolder::of(lease)?.pod()),
            lease.namespace().unwrap_or_default(),
            lease.name_any()
        ))
    })
}

/// How long `leases` must stay unchanged to show that no master is running.
fn quiet_period(leases: &[Lease]) -> Duration {
    let held = leases
        .iter()
        .filter(|lease| LeaseHolder::of(lease).is_some());
    held.map(|lease| lease.spec.as_ref().and_then(|it| it.lease_duration_seconds))
        // The masters clamp a Lease's duration to the same bounds.
        .map(|seconds| seconds.unwrap_or(0).clamp(15, 300).unsigned_abs())
        .max()
        .map_or(TAKEOVER_TIME, |seconds| Duration::from_secs(seconds.into()))
}
