//! Pure functions that decide whether a Lease may be acquired, and build the Lease to write.
//!
//! No two clocks are compared: a Lease has expired once this process has seen it unchanged for its
//! whole duration.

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

/// The spec that another holder last wrote to the Lease, and when it expires by this process's
/// clock.
#[derive(Default)]
pub struct ObservedLease(Option<(Option<LeaseSpec>, Instant)>);

impl ObservedLease {
    /// Whether another master held the Lease when it was last seen, even if that has expired.
    pub fn has_holder(&self) -> bool {
        self.0.is_some()
    }

    /// Records `lease`, which has just been read and is `None` if it does not exist, and returns
    /// whether `me` may acquire it.
    pub fn is_free(&mut self, lease: Option<&Lease>, me: &Candidate, now: Instant) -> bool {
        if let Some(lease) = lease {
            let is_other = |holder: LeaseHolder| holder != me.holder && !me.is_restart_of(&holder);
            if !LeaseHolder::of(lease).is_some_and(is_other) {
                self.0 = None;
            } else if self.0.as_ref().is_none_or(|(seen, _)| *seen != lease.spec) {
                // Honour a longer duration, which a later release may use, but cap it so that a
                // typo cannot block the election for days.
                let stated = lease.spec.as_ref().and_then(|it| it.lease_duration_seconds);
                let seconds = stated.unwrap_or(0).clamp(LEASE_SECONDS.into(), 300);
                let expires = now + Duration::from_secs(seconds.unsigned_abs().into());
                self.0 = Some((lease.spec.clone(), expires));
            }
        }
        // Deleting the Lease does not stop its holder, so the last observation still has to expire.
        self.0.as_ref().is_none_or(|(_, expires)| *expires <= now)
    }
}

/// Tells whether a Lease has been written between two reads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseVersion(Option<String>);

impl LeaseVersion {
    /// `lease` is `None` if it does not exist.
    pub fn of(lease: Option<&Lease>) -> Self {
        Self(lease.and_then(ResourceExt::resource_version))
    }
}

/// Returns `lease` as acquired or renewed by `me`.
pub fn acquired(mut lease: Lease, me: &LeaseHolder, now: Timestamp) -> Lease {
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

/// Returns `lease` without a holder.
pub fn released(mut lease: Lease) -> Lease {
    lease.annotations_mut().remove(ADDRESS_ANNOTATION);
    lease.spec.get_or_insert_default().holder_identity = None;
    lease
}

/// Returns the copy of the admins' pause that `lease` carries.
pub fn pause_annotation(lease: &Lease) -> Option<String> {
    lease.annotations().get(PAUSE_ANNOTATION).cloned()
}

/// Returns `lease` with its copy of the pause set or removed.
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
        acquired(Lease::default(), &holder.holder, now)
    }

    #[test]
    fn a_lease_expires_only_when_it_is_seen_unchanged_for_its_duration() {
        let (me, other) = (candidate("a", "10.0.0.1"), candidate("b", "10.0.0.2"));
        let (start, mut observed) = (Instant::now(), ObservedLease::default());
        let mut is_free = |lease: Option<Lease>, second| {
            observed.is_free(lease.as_ref(), &me, start + Duration::from_secs(second))
        };
        assert!(is_free(None, 0));
        // The holder's clock says 1970, which must be ignored.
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
            ObservedLease::default().is_free(Some(&held_by(&holder, 0)), &me, Instant::now())
        };
        let usual = || candidate("a", "10.0.0.1");
        let forwarded = || candidate("a", "10.0.0.1:443");
        assert!(is_free(usual(), usual()));
        assert!(!is_free(usual(), candidate("b", "10.0.0.1")));
        assert!(!is_free(usual(), candidate("a", "10.0.0.2")));
        assert!(!is_free(forwarded(), forwarded()));
    }
}
