//! Acquires, renews and releases the Lease.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Api,
    api::{ObjectMeta, PostParams},
};
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{info, warn};

use super::{
    Candidate, HeldLease, Leadership,
    lease::{self, LEASE_SECONDS, LeaseVersion, ObservedLease},
};
use crate::{
    api::{
        cluster::{CallError, FIELD_MANAGER},
        leader::LeaseHolder,
    },
    text,
};

const RENEW_INTERVAL: Duration = Duration::from_secs(2);
/// How long a leader keeps writing after it sent its last successful renewal. The rest of the
/// Lease's duration lets its last writes land before another master can take over.
const RENEW_DEADLINE: Duration = Duration::from_secs(LEASE_SECONDS as u64 - 5);
/// How often a standby reads the Lease, and a leader retries a failed renewal. It accounts for most
/// of the time that a handover takes.
pub const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// How soon the Lease is written again while its copy of the pause is out of date.
const PAUSE_COPY_DELAY: Duration = Duration::from_millis(100);
/// The deadline of one call. It is short enough for a second try within [`RENEW_DEADLINE`].
const CALL_DEADLINE: Duration = Duration::from_secs(4);

/// This master's part in the election. It publishes the outcome through [`Leadership`].
pub struct Election {
    api: Api<Lease>,
    name: String,
    me: Candidate,
    leadership: Leadership,
    observed: ObservedLease,
    /// Since when each poll has found the Lease free.
    free_since: Option<Instant>,
    /// While this master leads: the Lease as it last wrote it, and the handle that the term uses.
    acquired: Option<(Lease, HeldLease)>,
    /// The last leader or error that was logged, so that it is not repeated on every poll.
    last_logged: String,
}

/// The outcome of one [`Election::poll`].
pub enum PollOutcome {
    Acquired {
        held_lease: HeldLease,
        /// The version that the Lease had, if it had no holder.
        vacant_at: Option<LeaseVersion>,
    },
    StandingBy,
    /// The Lease could not be read or written. The error has been logged.
    Failed,
}

/// Reads the version that the Lease has now.
pub async fn read_lease_version(api: &Api<Lease>, name: &str) -> Result<LeaseVersion, CallError> {
    let found = with_deadline(api.get_opt(name)).await?;
    Ok(LeaseVersion::of(found.as_ref()))
}

impl Election {
    pub fn new(api: Api<Lease>, name: String, me: Candidate, leadership: Leadership) -> Self {
        Self {
            api,
            name,
            me,
            leadership,
            observed: ObservedLease::default(),
            free_since: None,
            acquired: None,
            last_logged: String::new(),
        }
    }

    /// Reads the Lease, and acquires it if it has been free for `delay`. Without a `delay`, this
    /// only finds out who leads.
    pub async fn poll(&mut self, delay: Option<Duration>) -> PollOutcome {
        self.try_poll(delay).await.unwrap_or_else(|error| {
            self.log_error(&error);
            PollOutcome::Failed
        })
    }

    async fn try_poll(&mut self, delay: Option<Duration>) -> Result<PollOutcome, CallError> {
        let found = with_deadline(self.api.get_opt(&self.name)).await?;
        if !(self.observed).is_free(found.as_ref(), &self.me, Instant::now()) {
            let holder = found.as_ref().and_then(LeaseHolder::of);
            let leader = text::escape(holder.as_ref().map_or("", LeaseHolder::pod));
            if self.should_log(&leader) {
                info!(leader, "standing by");
            }
            self.free_since = None;
            self.leadership.stand_by(holder.and_then(|it| it.address));
            return Ok(PollOutcome::StandingBy);
        }
        self.leadership.stand_by(None);
        let free_for = self.free_since.get_or_insert_with(Instant::now).elapsed();
        if delay.is_none_or(|delay| free_for < delay) {
            return Ok(PollOutcome::StandingBy);
        }
        let vacant_at = (!self.observed.has_holder()).then(|| LeaseVersion::of(found.as_ref()));
        match self.acquire_or_renew(found).await {
            Ok(held_lease) => Ok(PollOutcome::Acquired {
                held_lease,
                vacant_at,
            }),
            Err(error) if error.is_conflict() => Ok(PollOutcome::StandingBy),
            Err(error) => Err(error),
        }
    }

    /// Renews the Lease until it is lost or cannot be renewed in time. This master is then a
    /// standby.
    pub async fn keep_renewing(&mut self) {
        let mut interval = RENEW_INTERVAL;
        while let Some((lease, held_lease)) = &self.acquired {
            let (deadline, mut pause) = (*held_lease.deadline.lock(), held_lease.pause.subscribe());
            let is_outdated = lease::pause_annotation(lease) != *pause.borrow();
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
                // A process that resumes after being frozen finds both branches ready, and must see
                // the deadline first.
                biased;
                () = sleep_until(deadline) => break,
                renewed = renewal => match renewed {
                    Ok(()) => RENEW_INTERVAL,
                    Err(error) => {
                        self.log_error(&error);
                        RETRY_INTERVAL
                    }
                },
            };
        }
        (self.acquired, self.free_since) = (None, None);
        self.leadership.stand_by(None);
    }

    /// Stops leading, and releases the Lease so that a standby need not wait for it to expire.
    pub async fn release(mut self) {
        self.leadership.stand_by(None);
        let Some((_, held_lease)) = &self.acquired else {
            return;
        };
        // Read the Lease again: a cancelled renewal may have been applied, which would make the
        // cached `resourceVersion` stale.
        let release = async {
            let found = with_deadline(self.api.get_opt(&self.name)).await?;
            match found.filter(|lease| self.is_mine(lease)) {
                Some(lease) => {
                    let lease =
                        lease::with_pause(lease::released(lease), held_lease.pause_on_lease());
                    self.write(&lease).await.map(drop)
                }
                None => Ok(()),
            }
        };
        match release.await {
            Ok(()) => info!("released the Lease"),
            Err(error) => self.log_error(&error),
        }
    }

    async fn renew(&mut self) -> Result<(), CallError> {
        let last = self.acquired.as_ref().map(|(lease, _)| lease.clone());
        match self.acquire_or_renew(last).await {
            // The reply to a renewal was lost, or someone has edited, deleted or taken the Lease.
            Err(error) if error.is_conflict() || error.is_gone() => {}
            renewed => return renewed.map(drop),
        }
        let found = with_deadline(self.api.get_opt(&self.name)).await?;
        if found.as_ref().is_none_or(|lease| self.is_mine(lease)) {
            return self.acquire_or_renew(found).await.map(drop);
        }
        self.acquired = None;
        Ok(())
    }

    /// Writes the Lease with this master as its holder. The write is conditional on the
    /// `resourceVersion` of `found`, and creates the Lease if that is `None`.
    async fn acquire_or_renew(&mut self, found: Option<Lease>) -> Result<HeldLease, CallError> {
        let lease = found.unwrap_or_else(|| Lease {
            metadata: ObjectMeta {
                name: Some(self.name.clone()),
                ..ObjectMeta::default()
            },
            spec: None,
        });
        let deadline = Instant::now() + RENEW_DEADLINE;
        let held_lease = match &self.acquired {
            Some((_, held_lease)) => held_lease.clone(),
            None => HeldLease::new(deadline, lease::pause_annotation(&lease)),
        };
        let lease = lease::acquired(lease, &self.me.holder, Timestamp::now());
        let written = self
            .write(&lease::with_pause(lease, held_lease.pause_on_lease()))
            .await?;
        *held_lease.deadline.lock() = deadline;
        held_lease
            .written_pause
            .send_replace(lease::pause_annotation(&written));
        self.acquired = Some((written, held_lease.clone()));
        self.leadership.lead(held_lease.clone());
        self.last_logged.clear();
        Ok(held_lease)
    }

    async fn write(&self, lease: &Lease) -> Result<Lease, CallError> {
        let params = PostParams {
            field_manager: Some(FIELD_MANAGER.into()),
            dry_run: false,
        };
        if lease.metadata.resource_version.is_some() {
            with_deadline(self.api.replace(&self.name, &params, lease)).await
        } else {
            with_deadline(self.api.create(&params, lease)).await
        }
    }

    fn is_mine(&self, lease: &Lease) -> bool {
        LeaseHolder::of(lease).is_some_and(|holder| holder.identity == self.me.holder.identity)
    }

    fn log_error(&mut self, error: &CallError) {
        if self.should_log(&error.to_string()) {
            warn!(lease = self.name, %error, "cannot read or write the Lease");
        }
    }

    /// Remembers `line`, and returns whether it differs from the last one.
    fn should_log(&mut self, line: &str) -> bool {
        std::mem::replace(&mut self.last_logged, line.into()) != line
    }
}

async fn with_deadline<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, CallError> {
    let timed_out = |_| {
        CallError::other(&format!(
            "no answer from the API server in {CALL_DEADLINE:?}"
        ))
    };
    Ok(timeout(CALL_DEADLINE, call).await.map_err(timed_out)??)
}
