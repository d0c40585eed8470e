//! An admin's pause: it closes the gate, stops the pool, and outlives the master.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::{
    sync::{Mutex, watch},
    time::timeout,
};
use tracing::{info, warn};

use super::gate::{Gate, Paused};
use crate::{
    api::cluster::CallError,
    master::{
        jobs::Jobs,
        leader::HeldLease,
        state::{STATE_OBJECT, StateConfigMap, StoredRecords},
    },
    queue::{Backoff, Pool, Retries},
    text,
};

/// The pool is paused while the ConfigMap has this key, whatever it holds. So a record that is
/// damaged, or from a later release, errs on the side of not writing.
const PAUSE_KEY: &str = "pause";
/// Says which pause was ended last, since the copy on the Lease goes a moment later.
const RESUMED_KEY: &str = "resumed";
const FORMAT: u32 = 1;
/// A pause ends by the wall clock, which may be set meanwhile.
const CLOCK_CHECK: Duration = Duration::from_mins(1);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Pause {
    version: u32,
    pub since: Option<Timestamp>,
    pub reason: String,
    pub by: String,
    pub ends_at: Option<Timestamp>,
    pub allow_new_nodes: bool,
}

#[derive(Serialize, Deserialize)]
struct Resumed {
    version: u32,
    /// When the pause began.
    since: Option<Timestamp>,
}

impl Pause {
    pub fn new(
        reason: String,
        by: String,
        ends_at: Option<Timestamp>,
        allow_new_nodes: bool,
    ) -> Self {
        Self {
            version: FORMAT,
            since: Some(Timestamp::now()),
            reason,
            by,
            ends_at,
            allow_new_nodes,
        }
    }

    /// `None` if it has no end.
    fn left(&self) -> Option<Duration> {
        let left = self.ends_at?.duration_since(Timestamp::now());
        Some(left.try_into().unwrap_or_default())
    }

    fn parse(record: &str) -> Self {
        serde_json::from_str(record).unwrap_or_else(|_| Self {
            reason: format!(
                "ConfigMap {STATE_OBJECT} says: {}",
                text::shorten(record, 200)
            ),
            ..Self::default()
        })
    }

    /// The pause that the last leader left. Its copy on the Lease counts if the ConfigMap has been
    /// deleted or overwritten while no master was there to put it back.
    fn left_behind(stored: &StoredRecords, on_lease: Option<&str>) -> Option<Self> {
        let resumed = stored.parse::<Resumed>(RESUMED_KEY).ok().flatten();
        let is_in_force = |pause: &Self| resumed.is_none_or(|it| it.since != pause.since);
        let copy = on_lease.map(Self::parse).filter(is_in_force);
        stored.get(PAUSE_KEY).map(Self::parse).or(copy)
    }
}

/// Keeps the gate and the pool in step.
pub struct PauseControl {
    pool: Arc<Pool>,
    gate: Arc<Gate>,
    jobs: Jobs,
    state: Arc<StateConfigMap>,
    held_lease: HeldLease,
    /// Held for the whole of each change, so that they happen one at a time.
    changing: Mutex<()>,
    pause: watch::Sender<Option<Pause>>,
}

impl PauseControl {
    pub fn new(
        pool: Arc<Pool>,
        gate: Arc<Gate>,
        jobs: Jobs,
        state: Arc<StateConfigMap>,
        held_lease: HeldLease,
    ) -> Self {
        Self {
            pool,
            gate,
            jobs,
            state,
            held_lease,
            changing: Mutex::default(),
            pause: watch::Sender::default(),
        }
    }

    /// Takes up the pause that the last leader left.
    pub async fn load(&self, stored: &StoredRecords) -> Result<(), CallError> {
        let pause = Pause::left_behind(stored, self.held_lease.pause_on_lease().as_deref());
        if pause.is_some() && stored.get(PAUSE_KEY).is_none() {
            warn!("ConfigMap {STATE_OBJECT} has lost the pause, which goes on");
            return self.switch(pause).await;
        }
        self.apply(pause).await;
        Ok(())
    }

    pub fn paused(&self) -> Option<Pause> {
        self.pause.borrow().clone()
    }

    pub fn has_begun(&self) -> bool {
        self.gate.is_loaded()
    }

    /// Every watch has loaded.
    pub async fn begin(&self) {
        let _changing = self.changing.lock().await;
        self.gate.set_loaded();
        self.steer().await;
    }

    /// Returns once the writes in flight are over.
    pub async fn end(&self) {
        self.gate.set_ending();
        let _changing = self.changing.lock().await;
        self.steer().await;
    }

    /// Returns once the pause is in the ConfigMap and on the Lease, and the writes in flight are
    /// over. On an error the pool is as it was, or this master no longer leads.
    pub async fn pause(&self, mut pause: Pause) -> Result<(), CallError> {
        let _changing = self.changing.lock().await;
        if let Some(earlier) = self.paused() {
            pause.since = earlier.since.or(pause.since);
            if pause.reason.is_empty() {
                pause.reason = earlier.reason;
            }
        }
        self.switch(Some(pause)).await?;
        if !self.held_lease.until_pause_is_on_lease().await {
            return Err(CallError::other("this master no longer leads"));
        }
        Ok(())
    }

    /// Returns how many updates that had failed are tried again.
    pub async fn resume(&self) -> Result<usize, CallError> {
        let _changing = self.changing.lock().await;
        self.switch(None).await?;
        Ok(self.jobs.queue.requeue_failed())
    }

    /// Runs for ever.
    pub async fn end_timed_pauses(&self) {
        let mut pauses = self.pause.subscribe();
        let mut retries = Retries::new(Backoff::RECONNECT);
        loop {
            let left = pauses.borrow_and_update().as_ref().and_then(Pause::left);
            match left {
                None => drop(pauses.changed().await),
                Some(Duration::ZERO) => {
                    if let Err(error) = self.expire().await {
                        warn!(%error, "the pause is over, but ConfigMap {STATE_OBJECT} cannot be written");
                        retries.wait().await;
                    } else {
                        retries.reset();
                    }
                }
                Some(left) => drop(timeout(left.min(CLOCK_CHECK), pauses.changed()).await),
            }
        }
    }

    async fn expire(&self) -> Result<(), CallError> {
        let _changing = self.changing.lock().await;
        // An admin may have paused again meanwhile.
        if self.paused().and_then(|pause| pause.left()) == Some(Duration::ZERO) {
            self.switch(None).await?;
            info!(
                requeued = self.jobs.queue.requeue_failed(),
                "the pause has run its time"
            );
        }
        Ok(())
    }

    async fn switch(&self, pause: Option<Pause>) -> Result<(), CallError> {
        let record = (PAUSE_KEY, pause.as_ref().map(|pause| json!(pause)));
        match (self.paused(), &pause) {
            (Some(Pause { since, .. }), None) => {
                let resumed = json!(Resumed {
                    version: FORMAT,
                    since
                });
                (self.state.write_all([record, (RESUMED_KEY, Some(resumed))])).await?;
            }
            _ => self.state.write_all([record]).await?,
        }
        self.apply(pause).await;
        Ok(())
    }

    async fn apply(&self, pause: Option<Pause>) {
        self.gate.set_paused(match &pause {
            None => Paused::No,
            Some(pause) if pause.allow_new_nodes => Paused::ExceptNewNodes,
            Some(_) => Paused::Fully,
        });
        (self.held_lease).set_pause_on_lease(pause.as_ref().map(|pause| json!(pause).to_string()));
        self.pause.send_replace(pause);
        self.steer().await;
    }

    /// When this returns, every update that runs has seen the gate as it is now.
    async fn steer(&self) {
        self.pool.stop().await;
        if self.paused().is_none() {
            self.jobs.queue.retry_deferred();
        }
        if self.gate.needs_updaters() {
            self.pool.start();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = r#"{"version":1,"since":"2026-01-02T03:04:05Z","reason":"upgrade"}"#;

    #[test]
    fn a_pause_of_any_release_opens() {
        let first = Pause::parse(FIRST);
        assert_eq!(
            (first.since, first.reason.as_str()),
            ("2026-01-02T03:04:05Z".parse().ok(), "upgrade")
        );
        assert_eq!(
            Pause::parse(r#"{"version":2,"reason":"later","until":3}"#).reason,
            "later"
        );
        assert_eq!(
            Pause::parse("by hand").reason,
            "ConfigMap nodemark-state says: by hand"
        );
    }

    #[tokio::test]
    async fn the_copy_on_the_lease_counts_unless_that_very_pause_was_ended() {
        let resumed = |since| format!(r#"{{"version":1,"since":"{since}"}}"#);
        let is_paused = |records: &[(&str, &str)], on_lease| {
            Pause::left_behind(&StoredRecords::of(records), on_lease).is_some()
        };
        assert!(!is_paused(&[], None));
        assert!(is_paused(&[], Some(FIRST)));
        assert!(is_paused(
            &[(RESUMED_KEY, &resumed("2025-01-01T00:00:00Z"))],
            Some(FIRST)
        ));
        assert!(!is_paused(
            &[(RESUMED_KEY, &resumed("2026-01-02T03:04:05Z"))],
            Some(FIRST)
        ));
    }
}
