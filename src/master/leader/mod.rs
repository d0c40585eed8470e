//! Which of the masters leads. Only that one takes calls and writes; the others keep their watches
//! loaded, and say where it is.

mod candidate;
mod claim;
mod election;
mod lease_client;

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll};

use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;

pub use self::{
    candidate::{Candidate, CandidateError, CandidateFlags},
    election::Election,
    lease_client::lease_client,
};
use crate::api::dial::Address;

/// Which master leads, as far as this one knows.
#[derive(Clone, Default)]
pub struct Leadership(Arc<Mutex<Role>>);

enum Role {
    Leader(HeldLease),
    Standby(Standby),
}

impl Default for Role {
    fn default() -> Self {
        Self::Standby(Standby::default())
    }
}

/// This master does not lead.
#[derive(Clone, Debug, Default)]
pub struct Standby {
    pub leader: Option<Address>,
}

impl Leadership {
    pub fn leads(&self) -> bool {
        self.check().is_ok()
    }

    pub fn check(&self) -> Result<(), Standby> {
        match &*self.0.lock() {
            Role::Leader(held_lease) if held_lease.is_current() => Ok(()),
            Role::Leader(_) => Err(Standby::default()),
            Role::Standby(standby) => Err(standby.clone()),
        }
    }

    /// As [`HeldLease::run`], in the tenure that is under way.
    pub async fn while_leading<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let held_lease = match &*self.0.lock() {
            Role::Leader(held_lease) => held_lease.clone(),
            Role::Standby(_) => return None,
        };
        held_lease.run(work).await
    }

    fn lead(&self, held_lease: HeldLease) {
        *self.0.lock() = Role::Leader(held_lease);
    }

    fn stand_by(&self, leader: Option<Address>) {
        let before = std::mem::replace(&mut *self.0.lock(), Role::Standby(Standby { leader }));
        if let Role::Leader(held_lease) = before {
            held_lease.lost.cancel();
        }
    }
}

/// One unbroken hold on the Lease.
#[derive(Clone)]
pub struct HeldLease {
    /// When this master must have stopped writing, unless it renews the Lease.
    until: Arc<Mutex<Instant>>,
    lost: CancellationToken,
    /// A copy of the admins' pause, which the Lease carries in an annotation.
    pause: watch::Sender<Option<String>>,
    /// That annotation, as it was last written.
    written_pause: watch::Sender<Option<String>>,
}

impl HeldLease {
    fn new(until: Instant, pause: Option<String>) -> Self {
        Self {
            until: Arc::new(until.into()),
            lost: CancellationToken::new(),
            written_pause: watch::Sender::new(pause.clone()),
            pause: watch::Sender::new(pause),
        }
    }

    #[cfg(test)]
    pub fn unending() -> Self {
        Self::new(Instant::now() + std::time::Duration::from_hours(24), None)
    }

    /// This reads the clock, so it is right even in a process that has just been thawed.
    pub fn is_current(&self) -> bool {
        !self.lost.is_cancelled() && Instant::now() < *self.until.lock()
    }

    /// Returns when the Lease is lost.
    pub async fn ended(&self) {
        self.lost.cancelled().await;
    }

    /// Runs `work`, which makes no step once the tenure is over. `None` if it was cut short.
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

    pub fn pause_on_lease(&self) -> Option<String> {
        self.pause.borrow().clone()
    }

    /// The Lease is renewed at once, and has it from then on.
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
    async fn work_that_wakes_after_the_lease_has_run_out_makes_no_step() {
        let leadership = Leadership::default();
        let nap = |seconds| tokio::time::sleep(Duration::from_secs(seconds));
        assert_eq!(leadership.while_leading(nap(0)).await, None);

        leadership.lead(HeldLease::new(
            Instant::now() + Duration::from_secs(10),
            None,
        ));
        assert_eq!(leadership.while_leading(nap(9)).await, Some(()));
        let mut stepped = false;
        let late = async {
            nap(2).await;
            stepped = true;
        };
        assert_eq!(leadership.while_leading(late).await, None);
        assert!(!stepped && !leadership.leads());
    }
}
