//! Reads a kind's CRD, to find out why its objects have gone.

use std::time::Duration;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{Api, Client, api::ListParams, core::PartialObjectMeta};
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{info, warn};

use super::{RetainedChange, RetainedRow, RetainedTable, history::CrdState};
use crate::{
    api::cluster::{self, CallError},
    master::cache::watch::Watches,
};

/// The least time between two reads, however many objects come and go.
const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// How soon the CRD is read again after a read that failed or decided nothing.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

impl<V: RetainedRow> RetainedTable<V> {
    /// Reads the CRD whenever that is needed, and passes each resulting change to `changed`. Never
    /// returns.
    pub(in crate::master::cache) async fn follow_crd(
        &self,
        client: &Client,
        watches: &Watches,
        changed: impl Fn(RetainedChange<V>),
    ) {
        loop {
            // Wait for the list, or an object that has yet to be listed would look missing.
            watches.until_relisted().await;
            if self.needs_crd() {
                let read_at = Instant::now();
                let crd = read(client, V::CRD).await;
                changed(self.apply_crd_state(crd.map_err(|error| error.to_string()), read_at));
                sleep(MIN_INTERVAL).await;
            }
            match self.next_read() {
                Some(time) => drop(timeout_at(time, self.crd_read_requested.notified()).await),
                None => self.crd_read_requested.notified().await,
            }
        }
    }

    fn needs_crd(&self) -> bool {
        let state = self.state.lock();
        state.history.needs_crd() || state.list_error.is_some() || matches!(state.crd, Some(Err(_)))
    }

    /// When to read the CRD again, unless a change asks for it earlier.
    fn next_read(&self) -> Option<Instant> {
        let (state, now) = (self.state.lock(), Instant::now());
        let deadline = state.history.next_deadline();
        let is_stuck = state.list_error.is_some() || matches!(state.crd, Some(Err(_)));
        let retry = (state.history.needs_crd() || matches!(state.crd, Some(Err(_))))
            .then(|| now + RETRY_INTERVAL);
        deadline.filter(|_| !is_stuck).or(retry)
    }

    /// Applies a read of the CRD that began at `read_at`.
    fn apply_crd_state(
        &self,
        crd: Result<CrdState, String>,
        read_at: Instant,
    ) -> RetainedChange<V> {
        let kind = V::KIND;
        self.edit(|state| {
            let (lost, is_listed) = (state.history.lost(), state.list_error.is_none());
            let deleted = match &crd {
                Ok(crd) => state.history.apply_crd_state(crd, read_at, is_listed),
                Err(_) if state.crd.as_ref() == Some(&crd) => Vec::new(),
                Err(error) => {
                    warn!(error, "cannot read CRD {}", V::CRD);
                    Vec::new()
                }
            };
            state.crd = Some(crd);
            for key in &state.history.lost() - &lost {
                warn!(name = %key, "a {kind} went with its CRD, so nothing is removed from any Node");
            }
            for key in &deleted {
                info!(name = %key, "a {kind} was deleted");
            }
            deleted.into_iter().map(|key| (key, None)).collect()
        })
    }
}

/// Reads the CRD `name`. This is a list, since the master's role may not get it.
async fn read(client: &Client, name: &str) -> Result<CrdState, CallError> {
    let api = Api::<PartialObjectMeta<CustomResourceDefinition>>::all(client.clone());
    let named = ListParams::default().fields(&format!("metadata.name={name}"));
    let found = cluster::call(api.list(&named)).await?.items.pop();
    let live_crd = found.filter(|crd| crd.metadata.deletion_timestamp.is_none());
    let uid = live_crd.and_then(|crd| crd.metadata.uid);
    Ok(uid.map_or(CrdState::Gone, |uid| CrdState::Present { uid }))
}
