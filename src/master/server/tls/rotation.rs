//! Decides when the leader rotates the CA, and when a replica switches to the new one.
//!
//! Each wait is timed from when this process observed a change. So no two clocks are compared, and
//! time in which the ConfigMap lacked a CA never counts. A restart only makes a wait longer.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    keyring::Keyring,
    x509::{BACKDATE_SECONDS, Ca, Certificate},
};

/// A change that the leader makes to the Secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RotationStep {
    /// Create the next CA, so that it is published ahead of its use.
    Announce,
    /// Put the next CA to use.
    Promote,
    /// Someone has put another CA in the Secret, so list the one that is still served as a previous
    /// CA, to keep it trusted.
    KeepServedCa,
    /// Stop trusting the previous CAs.
    Retire,
}

/// What one replica has observed of the CAs, and when.
pub struct Rotation {
    overlap: Duration,
    /// The CA of the certificate that this replica serves, and since when it has served it.
    signer: (Ca, Instant),
    /// Each CA in the ConfigMap, and since when this replica has seen it there without a break.
    published: Vec<(Certificate, Instant)>,
}

impl Rotation {
    pub fn new(signer: Ca, overlap: Duration) -> Self {
        Self {
            overlap,
            signer: (signer, Instant::now()),
            published: Vec::new(),
        }
    }

    /// Records which CAs the ConfigMap holds now.
    pub fn observe_published(&mut self, published: &[Certificate]) {
        let dated = |it: &Certificate| {
            (
                it.clone(),
                self.published_since(it).unwrap_or_else(Instant::now),
            )
        };
        self.published = published.iter().map(dated).collect();
    }

    /// Records that this replica serves a certificate of `signer` from now on.
    pub fn set_signer(&mut self, signer: Ca) {
        self.signer = (signer, Instant::now());
    }

    /// Returns the step that is due at the Unix time `now`, if any.
    pub fn next_step(&self, keyring: &Keyring, now: i64) -> Option<RotationStep> {
        let (served, current) = (&self.signer.0.certificate, &keyring.current.certificate);
        if !keyring.trusted().contains(served) {
            // If the served CA is not published either, it was retired while this replica was cut
            // off, and must not come back.
            return self
                .published_since(served)
                .map(|_| RotationStep::KeepServedCa);
        }
        let has_settled = served == current && self.signer.1.elapsed() >= self.overlap;
        if has_settled && !keyring.previous.is_empty() {
            return Some(RotationStep::Retire);
        }
        match &keyring.next {
            Some(next) if next.certificate.expires <= now => Some(RotationStep::Announce),
            Some(next) => (self.has_reached_workers(&next.certificate) || current.expires <= now)
                .then_some(RotationStep::Promote),
            None => {
                (keyring.is_ours && now >= renewal_time(current)).then_some(RotationStep::Announce)
            }
        }
    }

    /// Returns `keyring` with `step` applied. Only [`RotationStep::Announce`] calls `new_ca`.
    pub fn apply<E>(
        &self,
        step: RotationStep,
        mut keyring: Keyring,
        new_ca: impl FnOnce() -> Result<Ca, E>,
    ) -> Result<Keyring, E> {
        match step {
            RotationStep::Announce => keyring.next = Some(new_ca()?),
            RotationStep::Promote => {
                if let Some(next) = keyring.next.take() {
                    let old = std::mem::replace(&mut keyring.current, next);
                    keyring.previous.push(old.certificate);
                }
            }
            RotationStep::KeepServedCa => keyring.previous.push(self.signer.0.certificate.clone()),
            RotationStep::Retire => keyring.previous.clear(),
        }
        Ok(keyring)
    }

    /// Returns the keyring that replaces a missing or damaged Secret. The served CA stays current
    /// until workers know `new_ca`, and is then rotated out, because whoever deleted the Secret may
    /// have meant to revoke it.
    pub fn restored(&self, new_ca: Ca) -> Keyring {
        Keyring {
            next: Some(new_ca),
            ..Keyring::new(self.signer.0.clone())
        }
    }

    /// Returns whether this replica should now serve a certificate of the keyring's current CA.
    pub fn should_switch(&self, keyring: &Keyring, now: i64) -> bool {
        let (served, current) = (&self.signer.0.certificate, &keyring.current.certificate);
        let is_trusted =
            keyring.trusted().contains(served) || self.published_since(served).is_some();
        served != current
            && current.is_valid(now)
            && (self.has_reached_workers(current) || !is_trusted || served.expires <= now)
    }

    /// Returns whether `ca` has been published for a whole overlap, so that workers have picked it
    /// up.
    fn has_reached_workers(&self, ca: &Certificate) -> bool {
        self.published_since(ca)
            .is_some_and(|time| time.elapsed() >= self.overlap)
    }

    fn published_since(&self, ca: &Certificate) -> Option<Instant> {
        let entry = self.published.iter().find(|(it, _)| it == ca);
        entry.map(|&(_, time)| time)
    }
}

/// Returns when `ca` is due to be replaced, which is two thirds into its lifetime.
fn renewal_time(ca: &Certificate) -> i64 {
    let lifetime = (ca.expires - ca.not_before - BACKDATE_SECONDS).max(0);
    ca.expires - lifetime / 3
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;
    use crate::master::server::tls::x509::now;

    const OVERLAP: Duration = Duration::from_mins(10);
    const SECOND: Duration = Duration::from_secs(1);
    const DAY: i64 = 24 * 60 * 60;

    fn ca() -> Ca {
        Ca::new(Duration::from_hours(30 * 24)).unwrap()
    }

    fn start() -> (Rotation, Keyring) {
        let keyring = Keyring::new(ca());
        let mut rotation = Rotation::new(keyring.current.clone(), OVERLAP);
        rotation.observe_published(&keyring.trusted());
        (rotation, keyring)
    }

    #[track_caller]
    fn apply_due_step(
        rotation: &mut Rotation,
        keyring: &mut Keyring,
        now: i64,
        step: RotationStep,
    ) {
        assert_eq!(rotation.next_step(keyring, now), Some(step));
        *keyring = (rotation.apply(step, keyring.clone(), || Ok::<_, ()>(ca()))).unwrap();
        rotation.observe_published(&keyring.trusted());
    }

    #[tokio::test(start_paused = true)]
    async fn a_ca_is_published_for_the_overlap_before_and_after_its_use() {
        let (mut rotation, mut keyring) = start();
        assert_eq!(rotation.next_step(&keyring, now() + 19 * DAY), None);
        let day = now() + 21 * DAY;
        apply_due_step(&mut rotation, &mut keyring, day, RotationStep::Announce);

        // Time in which the ConfigMap lacked it starts the wait again.
        advance(OVERLAP / 2).await;
        rotation.observe_published(&[]);
        rotation.observe_published(&keyring.trusted());
        advance(OVERLAP.saturating_sub(SECOND)).await;
        assert_eq!(rotation.next_step(&keyring, day), None);
        advance(SECOND).await;
        apply_due_step(&mut rotation, &mut keyring, day, RotationStep::Promote);

        assert!(rotation.should_switch(&keyring, day));
        rotation.set_signer(keyring.current.clone());
        advance(OVERLAP.saturating_sub(SECOND)).await;
        assert_eq!(
            (rotation.next_step(&keyring, now()), keyring.trusted().len()),
            (None, 2)
        );
        advance(SECOND).await;
        apply_due_step(&mut rotation, &mut keyring, now(), RotationStep::Retire);
        assert_eq!(
            (rotation.next_step(&keyring, now()), keyring.trusted().len()),
            (None, 1)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_ca_that_has_expired_is_replaced_without_a_wait() {
        let (mut rotation, mut keyring) = start();
        keyring.next = Some(ca());
        let day = now() + 31 * DAY;
        assert_eq!(
            rotation.next_step(&keyring, day),
            Some(RotationStep::Announce)
        );
        keyring.next = Ca::new(Duration::from_hours(90 * 24)).ok();
        apply_due_step(&mut rotation, &mut keyring, day, RotationStep::Promote);
        assert!(rotation.should_switch(&keyring, day));
    }

    #[tokio::test(start_paused = true)]
    async fn a_foreign_ca_also_waits_for_the_overlap_and_is_never_renewed() {
        let (mut rotation, _) = start();
        let mut theirs = Keyring::new(ca());
        theirs.is_ours = false;
        assert!(!rotation.should_switch(&theirs, now()));
        apply_due_step(
            &mut rotation,
            &mut theirs,
            now(),
            RotationStep::KeepServedCa,
        );
        assert!(!rotation.should_switch(&theirs, now()));
        advance(OVERLAP).await;
        assert!(rotation.should_switch(&theirs, now()));
        assert_eq!(rotation.next_step(&theirs, now() + 29 * DAY), None);
        for invalid_at in [now() + 31 * DAY, now() - 2 * DAY] {
            assert!(!rotation.should_switch(&theirs, invalid_at));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_replica_that_missed_a_rotation_does_not_bring_the_old_ca_back() {
        let (mut rotation, _) = start();
        let keyring = Keyring::new(ca());
        rotation.observe_published(&keyring.trusted());
        assert_eq!(rotation.next_step(&keyring, now()), None);
        assert!(rotation.should_switch(&keyring, now()));
    }
}
