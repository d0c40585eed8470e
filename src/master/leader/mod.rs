//! Leader election. Only the leader accepts calls and writes to the cluster. A standby keeps its
//! watches loaded, and tells callers where the leader is.

mod candidate;
mod election;
mod lease;
mod lease_client;

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll};

use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;

pub use self::{
    candidate::{Candidate, CandidateError, CandidateFlags},
    election::{Election, PollOutcome, RETRY_INTERVAL, read_lease_version},
    lease::LeaseVersion,
    lease_client::lease_client,
};
use crate::api::dial::Address;

/// Which master leads, as far as this one knows.
#[derive(Clone, Default)]
pub struct Leadership(Arc<Mutex<ElectionRole>>);

enum ElectionRole {
    Leader(HeldLease),
    Standby(Standby),
}

impl Default for ElectionRole {
    fn default() -> Self {
        Self::Standby(Standby::default())
    }
}

/// This master does not lead.
#[derive(Clone, Debug, Default)]
pub struct Standby {
    /// The leader's address, if it is known.
    pub leader: Option<Address>,
}

impl Leadership {
    pub fn is_leader(&self) -> bool {
        self.check().is_ok()
    }

    /// Succeeds if this master leads right now.
    pub fn check(&self) -> Result<(), Standby> {
        match &*self.0.lock() {
            ElectionRole::Leader(held_lease) if held_lease.is_current() => Ok(()),
            ElectionRole::Leader(_) => Err(Standby::default()),
            ElectionRole::Standby(standby) => Err(standby.clone()),
        }
    }

    /// As [`HeldLease::run`] with the Lease that is held now. Returns `None` at once on a standby.
    pub async fn while_leading<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let held_lease = match &*self.0.lock() {
            ElectionRole::Leader(held_lease) => held_lease.clone(),
            ElectionRole::Standby(_) => return None,
        };
        held_lease.run(work).await
    }

    fn lead(&self, held_lease: HeldLease) {
        *self.0.lock() = ElectionRole::Leader(held_lease);
    }

    fn stand_by(&self, leader: Option<Address>) {
        let before = std::mem::replace(
            &mut *self.0.lock(),
            ElectionRole::Standby(Standby { leader }),
        );
        if let ElectionRole::Leader(held_lease) = before {
            held_lease.lost.cancel();
        }
    }
}

/// A handle on the Lease for one term, from when this master acquires it until it loses it.
#[derive(Clone)]
pub struct HeldLease {
    /// When this master must have stopped writing, unless it renews the Lease.
    deadline: Arc<Mutex<Instant>>,
    lost: CancellationToken,
    /// A copy of the admins' pause, which the Lease carries in an annotation.
    pause: watch::Sender<Option<String>>,
    /// The value of that annotation when the Lease was last written.
    written_pause: watch::Sender<Option<String>>,
}

impl HeldLease {
    fn new(deadline: Instant, pause: Option<String>) -> Self {
        Self {
            deadline: Arc::new(deadline.into()),
            lost: CancellationToken::new(),
            written_pause: watch::Sender::new(pause.clone()),
            pause: watch::Sender::new(pause),
        }
    }

    /// Returns a Lease that does not expire during a test.
    #[cfg(test)]
    pub fn for_test() -> Self {
        Self::new(Instant::now() + std::time::Duration::from_hours(24), None)
    }

    /// Returns whether this master may still write. It reads the clock, so it is right even in a
    /// process that has just resumed after being frozen.
    pub fn is_current(&self) -> bool {
        !self.lost.is_cancelled() && Instant::now() < *self.deadline.lock()
    }

    /// Waits until the Lease is lost.
    pub async fn ended(&self) {
        self.lost.cancelled().await;
    }

    /// Runs `work`, but never polls it once the Lease is lost or past its deadline. Returns `None`
    /// in that case.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        let fenced = poll_fn(|context| {
            if self.is_current() {
                work.as_mut().poll(context).map(Some)
            } else {
                Poll::Ready(None)
            }
        });
        self.lost.run_until_cancelled(fenced).await.flatten()
    }

    /// Returns the copy of the pause that the Lease has, or is about to get.
    pub fn pause_on_lease(&self) -> Option<String> {
        self.pause.borrow().clone()
    }

    /// Sets the Lease's copy of the pause. A change triggers an immediate renewal, which writes it.
    pub fn set_pause_on_lease(&self, pause: Option<String>) {
        if *self.pause.borrow() != pause {
            self.pause.send_replace(pause);
        }
    }

    /// Waits until the Lease has what [`Self::set_pause_on_lease`] was last given. Returns false if
    /// the Lease is lost first.
    pub async fn until_pause_is_on_lease(&self) -> bool {
        let (pause, mut written) = (self.pause_on_lease(), self.written_pause.subscribe());
        let is_written = async { written.wait_for(|it| *it == pause).await.is_ok() };
        self.lost.run_until_cancelled(is_written).await == Some(true)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn work_that_wakes_after_the_lease_has_expired_is_not_polled() {
        let leadership = Leadership::default();
        let sleep_for = |seconds| tokio::time::sleep(Duration::from_secs(seconds));
        assert_eq!(leadership.while_leading(sleep_for(0)).await, None);

        leadership.lead(HeldLease::new(
            Instant::now() + Duration::from_secs(10),
            None,
        ));
        assert_eq!(leadership.while_leading(sleep_for(9)).await, Some(()));
        let mut stepped = false;
        let late = async {
            sleep_for(2).await;
            stepped = true;
        };
        assert_eq!(leadership.while_leading(late).await, None);
        assert!(!stepped && !leadership.is_leader());
    }
}
