//! Takes the Lease, keeps it, and lets go of it.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Api,
    api::{ObjectMeta, PostParams},
};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{info, warn};

use super::{
    Candidate, HeldLease, Leadership,
    claim::{self, LEASE_SECONDS, Sighting},
};
use crate::{
    api::{
        cluster::{CallError, FIELD_MANAGER},
        leader::LeaseHolder,
    },
    text,
};

const RENEW_EVERY: Duration = Duration::from_secs(2);
/// How long a leader goes on after sending its last renewal that succeeded. The rest of the Lease's
/// duration is for its last writes to land.
const TENURE: Duration = Duration::from_secs(LEASE_SECONDS as u64 - 5);
/// How often a standby looks, which is most of what a handover takes.
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// How soon the Lease is written again while it lacks the pause, or has one that is over.
const PAUSE_COPY_DELAY: Duration = Duration::from_millis(100);
/// Short enough for a second try within the tenure.
const DEADLINE: Duration = Duration::from_secs(4);

pub struct Election {
    api: Api<Lease>,
    name: String,
    me: Candidate,
    leadership: Leadership,
    sighting: Sighting,
    /// The Lease as this master last wrote it.
    held: Option<(Lease, HeldLease)>,
    /// What was last logged, so that it is not said twice a second.
    said: String,
}

impl Election {
    pub fn new(api: Api<Lease>, name: String, me: Candidate, leadership: Leadership) -> Self {
        Self {
            api,
            name,
            me,
            leadership,
            sighting: Sighting::default(),
            held: None,
            said: String::new(),
        }
    }

    /// Takes the Lease if it is free.
    pub async fn try_to_win(&mut self) -> Result<Option<HeldLease>, CallError> {
        let found = in_time(self.api.get_opt(&self.name)).await?;
        if (self.sighting).is_free(found.as_ref(), &self.me, Instant::now()) {
            return match self.claim(found).await {
                Err(error) if error.is_conflict() => Ok(None),
                claimed => claimed.map(Some),
            };
        }
        let holder = found.as_ref().and_then(LeaseHolder::of);
        let leader = text::escape(holder.as_ref().map_or("", LeaseHolder::pod));
        if self.is_news(&leader) {
            info!(leader, "standing by");
        }
        self.leadership.stand_by(holder.and_then(|it| it.address));
        Ok(None)
    }

    /// Returns when this master holds the Lease.
    pub async fn win(&mut self) -> HeldLease {
        loop {
            match self.try_to_win().await {
                Ok(Some(held_lease)) => return held_lease,
                Ok(None) => {}
                Err(error) => self.warn_of(&error),
            }
            sleep(LOOK_EVERY).await;
        }
    }

    /// Renews the Lease. Returns, as a standby, when it is lost or could not be renewed in time.
    pub async fn keep(&mut self) {
        let mut interval = RENEW_EVERY;
        while let Some((lease, held_lease)) = &self.held {
            let (until, mut pause) = (*held_lease.until.lock(), held_lease.pause.subscribe());
            let is_outdated = claim::pause_on(lease) != *pause.borrow();
            let renewal = async {
                let wait = if is_outdated {
                    PAUSE_COPY_DELAY
                } else {
                    interval
                };
                let _ = timeout(wait, pause.changed()).await;
                self.renew().await
            };
            interval = tokio::select! {
                // A process that is thawed finds both due.
                biased;
                () = sleep_until(until) => break,
                renewed = renewal => match renewed {
                    Ok(()) => RENEW_EVERY,
                    Err(error) => {
                        self.warn_of(&error);
                        LOOK_EVERY
                    }
                },
            };
        }
        self.held = None;
        self.leadership.stand_by(None);
    }

    /// Stops leading, and frees the Lease so that a standby need not wait for it to run out.
    pub async fn resign(mut self) {
        self.leadership.stand_by(None);
        let Some((_, held_lease)) = &self.held else {
            return;
        };
        // A renewal that was cut short may have been applied, so the version that is held is no good.
        let release = async {
            let found = in_time(self.api.get_opt(&self.name)).await?;
            match found.filter(|lease| self.is_mine(lease)) {
                Some(lease) => {
                    let lease =
                        claim::with_pause(claim::released(lease), held_lease.pause_on_lease());
                    self.write(&lease).await.map(drop)
                }
                None => Ok(()),
            }
        };
        let released = match release.await {
            Ok(()) => return info!("released the Lease"),
            Err(error) => error,
        };
        self.warn_of(&released);
    }

    async fn renew(&mut self) -> Result<(), CallError> {
        let last = self.held.as_ref().map(|(lease, _)| lease.clone());
        match self.claim(last).await {
            // The reply to a renewal was lost, or someone has edited, deleted or taken the Lease.
            Err(error) if error.is_conflict() || error.is_gone() => {}
            renewed => return renewed.map(drop),
        }
        let found = in_time(self.api.get_opt(&self.name)).await?;
        if found.as_ref().is_none_or(|lease| self.is_mine(lease)) {
            return self.claim(found).await.map(drop);
        }
        self.held = None;
        Ok(())
    }

    /// `found` has the version that the write is conditional on.
    async fn claim(&mut self, found: Option<Lease>) -> Result<HeldLease, CallError> {
        let lease = found.unwrap_or_else(|| Lease {
            metadata: ObjectMeta {
                name: Some(self.name.clone()),
                ..ObjectMeta::default()
            },
            spec: None,
        });
        let until = Instant::now() + TENURE;
        let held_lease = match &self.held {
            Some((_, held_lease)) => held_lease.clone(),
            None => HeldLease::new(until, claim::pause_on(&lease)),
        };
        let lease = claim::claimed(lease, &self.me.holder, Timestamp::now());
        let written = self
            .write(&claim::with_pause(lease, held_lease.pause_on_lease()))
            .await?;
        *held_lease.until.lock() = until;
        held_lease
            .written_pause
            .send_replace(claim::pause_on(&written));
        self.held = Some((written, held_lease.clone()));
        self.leadership.lead(held_lease.clone());
        self.said.clear();
        Ok(held_lease)
    }

    async fn write(&self, lease: &Lease) -> Result<Lease, CallError> {
        let params = PostParams {
            field_manager: Some(FIELD_MANAGER.into()),
            dry_run: false,
        };
        if lease.metadata.resource_version.is_some() {
            in_time(self.api.replace(&self.name, &params, lease)).await
        } else {
            in_time(self.api.create(&params, lease)).await
        }
    }

    fn is_mine(&self, lease: &Lease) -> bool {
        LeaseHolder::of(lease).is_some_and(|holder| holder.identity == self.me.holder.identity)
    }

    fn warn_of(&mut self, error: &CallError) {
        if self.is_news(&error.to_string()) {
            warn!(lease = self.name, %error, "cannot read or write the Lease");
        }
    }

    fn is_news(&mut self, line: &str) -> bool {
        std::mem::replace(&mut self.said, line.into()) != line
    }
}

async fn in_time<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, CallError> {
    let late = |_| CallError::other(&format!("no answer from the API server in {DEADLINE:?}"));
    Ok(timeout(DEADLINE, call).await.map_err(late)??)
}
