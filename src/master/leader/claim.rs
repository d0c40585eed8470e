//! Decides from what a Lease says whether it may be taken, and what it then says. No two clocks are
//! compared: a Lease has run out when this process has seen it unchanged for its whole duration.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::ResourceExt;
use tokio::time::Instant;

use super::Candidate;
use crate::api::leader::{ADDRESS_ANNOTATION, LeaseHolder};

pub const LEASE_SECONDS: u8 = 15;
const PAUSE_ANNOTATION: &str = "nodemark.io/pause";

/// The last sign of life of another holder.
#[derive(Default)]
pub struct Sighting(Option<(Option<LeaseSpec>, Instant)>);

impl Sighting {
    /// `lease` has just been read, and is `None` if there is none.
    pub fn is_free(&mut self, lease: Option<&Lease>, me: &Candidate, now: Instant) -> bool {
        if let Some(lease) = lease {
            let is_other = |holder: LeaseHolder| holder != me.holder && !me.succeeds(&holder);
            if !LeaseHolder::of(lease).is_some_and(is_other) {
                self.0 = None;
            } else if self.0.as_ref().is_none_or(|(seen, _)| *seen != lease.spec) {
                // A later release may hold it for longer. A typing mistake must not, for days.
                let stated = lease.spec.as_ref().and_then(|it| it.lease_duration_seconds);
                let seconds = stated.unwrap_or(0).clamp(LEASE_SECONDS.into(), 300);
                let ends = now + Duration::from_secs(seconds.unsigned_abs().into());
                self.0 = Some((lease.spec.clone(), ends));
            }
        }
        // Deleting the Lease does not stop its holder, so what was seen of that still counts.
        self.0.as_ref().is_none_or(|(_, ends)| *ends <= now)
    }
}

/// `lease` as it is once `me` has taken or renewed it.
pub fn claimed(mut lease: Lease, me: &LeaseHolder, now: Timestamp) -> Lease {
    let address = me.address.iter();
    let address = address.map(|address| (ADDRESS_ANNOTATION.to_owned(), address.to_string()));
    lease.annotations_mut().extend(address);
    let spec = lease.spec.get_or_insert_default();
    if spec.holder_identity.as_ref() != Some(&me.identity) {
        spec.holder_identity = Some(me.identity.clone());
        spec.acquire_time = Some(MicroTime(now));
        spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |it| it.saturating_add(1)));
    }
    spec.renew_time = Some(MicroTime(now));
    spec.lease_duration_seconds = Some(LEASE_SECONDS.into());
    lease
}

/// `lease` as it is once its holder has let go.
pub fn released(mut lease: Lease) -> Lease {
    lease.annotations_mut().remove(ADDRESS_ANNOTATION);
    lease.spec.get_or_insert_default().holder_identity = None;
    lease
}

pub fn pause_on(lease: &Lease) -> Option<String> {
    lease.annotations().get(PAUSE_ANNOTATION).cloned()
}

pub fn with_pause(mut lease: Lease, pause: Option<String>) -> Lease {
    let annotations = lease.annotations_mut();
    annotations.remove(PAUSE_ANNOTATION);
    annotations.extend(pause.map(|pause| (PAUSE_ANNOTATION.to_owned(), pause)));
    lease
}

#[cfg(test)]
mod tests {
    use super::*;

    fn candidate(pod: &str, address: &str) -> Candidate {
        Candidate::named(pod, address, 8443).unwrap()
    }

    fn held_by(holder: &Candidate, second: i64) -> Lease {
        let now = Timestamp::from_second(second).unwrap();
        claimed(Lease::default(), &holder.holder, now)
    }

    #[test]
    fn a_lease_runs_out_only_when_it_is_seen_unchanged_for_its_duration() {
        let (me, other) = (candidate("a", "10.0.0.1"), candidate("b", "10.0.0.2"));
        let (start, mut sighting) = (Instant::now(), Sighting::default());
        let mut is_free = |lease: Option<Lease>, second| {
            sighting.is_free(lease.as_ref(), &me, start + Duration::from_secs(second))
        };
        assert!(is_free(None, 0));
        // The holder's clock says 1970, which counts for nothing.
        assert!(!is_free(Some(held_by(&other, 0)), 0));
        assert!(!is_free(Some(held_by(&other, 2)), 14));
        assert!(!is_free(Some(held_by(&other, 2)), 28));
        assert!(!is_free(None, 28));
        assert!(is_free(Some(held_by(&other, 2)), 29));
        assert!(!is_free(Some(held_by(&other, 4)), 30));
        assert!(is_free(Some(released(held_by(&other, 4))), 30));
    }

    #[test]
    fn only_an_earlier_process_of_the_same_pod_and_port_is_not_waited_for() {
        let is_free = |me: Candidate, holder: Candidate| {
            Sighting::default().is_free(Some(&held_by(&holder, 0)), &me, Instant::now())
        };
        let usual = || candidate("a", "10.0.0.1");
        let forwarded = || candidate("a", "10.0.0.1:443");
        assert!(is_free(usual(), usual()));
        assert!(!is_free(usual(), candidate("b", "10.0.0.1")));
        assert!(!is_free(usual(), candidate("a", "10.0.0.2")));
        assert!(!is_free(forwarded(), forwarded()));
    }
}
