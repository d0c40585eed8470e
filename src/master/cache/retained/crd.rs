//! Reads a kind's CRD, to find out why its objects have gone.

use std::time::Duration;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{Api, Client, api::ListParams, core::PartialObjectMeta};
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{info, warn};

use super::{Applied, Retained, RetainedRow, history::Crd};
use crate::{
    api::cluster::{self, CallError},
    master::cache::watch::Watches,
};

/// The least time between two reads, however many objects come and go.
const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// How soon a read that settled nothing is made again.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

impl<V: RetainedRow> Retained<V> {
    /// Runs for ever, and tells `changed` what each read comes to.
    pub(in crate::master::cache) async fn follow_crd(
        &self,
        client: &Client,
        watches: &Watches,
        changed: impl Fn(Applied<V>),
    ) {
        loop {
            // An object is not missing just because it has yet to be listed.
            watches.listed_anew().await;
            if self.needs_crd() {
                let asked = Instant::now();
                let crd = read(client, V::CRD).await;
                changed(self.judge(crd.map_err(|error| error.to_string()), asked));
                sleep(MIN_INTERVAL).await;
            }
            match self.next_read() {
                Some(time) => drop(timeout_at(time, self.crd_wanted.notified()).await),
                None => self.crd_wanted.notified().await,
            }
        }
    }

    fn needs_crd(&self) -> bool {
        let known = self.known.lock();
        known.history.needs_crd() || known.unlisted.is_some() || matches!(known.crd, Some(Err(_)))
    }

    fn next_read(&self) -> Option<Instant> {
        let (known, now) = (self.known.lock(), Instant::now());
        let deadline = known.history.next_deadline();
        let is_stuck = known.unlisted.is_some() || matches!(known.crd, Some(Err(_)));
        let retry = (known.history.needs_crd() || matches!(known.crd, Some(Err(_))))
            .then(|| now + RETRY_INTERVAL);
        deadline.filter(|_| !is_stuck).or(retry)
    }

    fn judge(&self, crd: Result<Crd, String>, asked: Instant) -> Applied<V> {
        let kind = V::KIND;
        self.edit(|known| {
            let (lost, is_listed) = (known.history.lost(), known.unlisted.is_none());
            let deleted = match &crd {
                Ok(crd) => known.history.judge(crd, asked, is_listed),
                Err(_) if known.crd.as_ref() == Some(&crd) => Vec::new(),
                Err(error) => {
                    warn!(error, "cannot read CRD {}", V::CRD);
                    Vec::new()
                }
            };
            known.crd = Some(crd);
            for key in &known.history.lost() - &lost {
                warn!(name = %key, "a {kind} went with its CRD, so nothing is removed from any Node");
            }
            for key in &deleted {
                info!(name = %key, "a {kind} was deleted");
            }
            deleted.into_iter().map(|key| (key, None)).collect()
        })
    }
}

/// The master's role may list this one CRD, but not get it.
async fn read(client: &Client, name: &str) -> Result<Crd, CallError> {
    let api = Api::<PartialObjectMeta<CustomResourceDefinition>>::all(client.clone());
    let named = ListParams::default().fields(&format!("metadata.name={name}"));
    let found = cluster::call(api.list(&named)).await?.items.pop();
    let sound = found.filter(|crd| crd.metadata.deletion_timestamp.is_none());
    let uid = sound.and_then(|crd| crd.metadata.uid);
    Ok(uid.map_or(Crd::Gone, |uid| Crd::Sound { uid }))
}
