//! Decides when the CA changes, and when a replica follows.
//!
//! Each wait is timed by what this process has seen for itself. So no two clocks are compared, and
//! time in which the ConfigMap lacked a CA never counts. A restart only makes a wait longer.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    keyring::Keyring,
    x509::{CLOCK_SLACK, Ca, Certificate},
};

/// A change that the leader makes to the Secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Make the next CA.
    Announce,
    /// Put the next CA to use.
    Promote,
    /// Someone has put another CA in the Secret: go on trusting the one that is served.
    Bridge,
    /// Stop trusting the previous CAs.
    Retire,
}

/// What one replica has seen.
pub struct Rotation {
    overlap: Duration,
    /// The CA of the certificate that it serves, and since when.
    signer: (Ca, Instant),
    /// What the ConfigMap holds, and since when.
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

    pub fn see_published(&mut self, published: &[Certificate]) {
        let dated = |it: &Certificate| (it.clone(), self.since(it).unwrap_or_else(Instant::now));
        self.published = published.iter().map(dated).collect();
    }

    pub fn sign_with(&mut self, signer: Ca) {
        self.signer = (signer, Instant::now());
    }

    pub fn step(&self, keyring: &Keyring, now: i64) -> Option<Step> {
        let (served, current) = (&self.signer.0.certificate, &keyring.current.certificate);
        if !keyring.trusted().contains(served) {
            // Unless it was retired while this replica was cut off.
            return self.since(served).map(|_| Step::Bridge);
        }
        let has_settled = served == current && self.signer.1.elapsed() >= self.overlap;
        if has_settled && !keyring.previous.is_empty() {
            return Some(Step::Retire);
        }
        match &keyring.next {
            Some(next) if next.certificate.expires <= now => Some(Step::Announce),
            Some(next) => (self.has_reached_workers(&next.certificate) || current.expires <= now)
                .then_some(Step::Promote),
            None => (keyring.is_ours && now >= due(current)).then_some(Step::Announce),
        }
    }

    /// `keyring` after `step`. `fresh` is needed only to announce.
    pub fn after<E>(
        &self,
        step: Step,
        mut keyring: Keyring,
        fresh: impl FnOnce() -> Result<Ca, E>,
    ) -> Result<Keyring, E> {
        match step {
            Step::Announce => keyring.next = Some(fresh()?),
            Step::Promote => {
                if let Some(next) = keyring.next.take() {
                    let old = std::mem::replace(&mut keyring.current, next);
                    keyring.previous.push(old.certificate);
                }
            }
            Step::Bridge => keyring.previous.push(self.signer.0.certificate.clone()),
            Step::Retire => keyring.previous.clear(),
        }
        Ok(keyring)
    }

    /// In place of a Secret that is gone or damaged. Workers keep the CA that they know until they
    /// know `fresh`, and then it goes: whoever deleted the Secret may have had good reason.
    pub fn restored(&self, fresh: Ca) -> Keyring {
        Keyring {
            next: Some(fresh),
            ..Keyring::of(self.signer.0.clone())
        }
    }

    /// Whether to serve a certificate of the keyring's current CA from now on.
    pub fn should_follow(&self, keyring: &Keyring, now: i64) -> bool {
        let (served, current) = (&self.signer.0.certificate, &keyring.current.certificate);
        let is_trusted = keyring.trusted().contains(served) || self.since(served).is_some();
        served != current
            && current.is_valid(now)
            && (self.has_reached_workers(current) || !is_trusted || served.expires <= now)
    }

    fn has_reached_workers(&self, ca: &Certificate) -> bool {
        self.since(ca)
            .is_some_and(|since| since.elapsed() >= self.overlap)
    }

    fn since(&self, ca: &Certificate) -> Option<Instant> {
        let entry = self.published.iter().find(|(it, _)| it == ca);
        entry.map(|&(_, since)| since)
    }
}

/// Two thirds into its life.
fn due(ca: &Certificate) -> i64 {
    let lifetime = (ca.expires - ca.starts - CLOCK_SLACK).max(0);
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
        let keyring = Keyring::of(ca());
        let mut rotation = Rotation::new(keyring.current.clone(), OVERLAP);
        rotation.see_published(&keyring.trusted());
        (rotation, keyring)
    }

    #[track_caller]
    fn take(rotation: &mut Rotation, keyring: &mut Keyring, now: i64, step: Step) {
        assert_eq!(rotation.step(keyring, now), Some(step));
        *keyring = (rotation.after(step, keyring.clone(), || Ok::<_, ()>(ca()))).unwrap();
        rotation.see_published(&keyring.trusted());
    }

    #[tokio::test(start_paused = true)]
    async fn a_ca_is_published_for_the_overlap_before_and_after_its_use() {
        let (mut rotation, mut keyring) = start();
        assert_eq!(rotation.step(&keyring, now() + 19 * DAY), None);
        let day = now() + 21 * DAY;
        take(&mut rotation, &mut keyring, day, Step::Announce);

        // Time in which the ConfigMap lacked it starts the wait again.
        advance(OVERLAP / 2).await;
        rotation.see_published(&[]);
        rotation.see_published(&keyring.trusted());
        advance(OVERLAP.saturating_sub(SECOND)).await;
        assert_eq!(rotation.step(&keyring, day), None);
        advance(SECOND).await;
        take(&mut rotation, &mut keyring, day, Step::Promote);

        assert!(rotation.should_follow(&keyring, day));
        rotation.sign_with(keyring.current.clone());
        advance(OVERLAP.saturating_sub(SECOND)).await;
        assert_eq!(
            (rotation.step(&keyring, now()), keyring.trusted().len()),
            (None, 2)
        );
        advance(SECOND).await;
        take(&mut rotation, &mut keyring, now(), Step::Retire);
        assert_eq!(
            (rotation.step(&keyring, now()), keyring.trusted().len()),
            (None, 1)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_ca_that_has_expired_is_replaced_without_a_wait() {
        let (mut rotation, mut keyring) = start();
        keyring.next = Some(ca());
        let day = now() + 31 * DAY;
        assert_eq!(rotation.step(&keyring, day), Some(Step::Announce));
        keyring.next = Ca::new(Duration::from_hours(90 * 24)).ok();
        take(&mut rotation, &mut keyring, day, Step::Promote);
        assert!(rotation.should_follow(&keyring, day));
    }

    #[tokio::test(start_paused = true)]
    async fn a_ca_that_someone_put_in_the_secret_waits_too_and_is_theirs_to_renew() {
        let (mut rotation, _) = start();
        let mut theirs = Keyring::of(ca());
        theirs.is_ours = false;
        assert!(!rotation.should_follow(&theirs, now()));
        take(&mut rotation, &mut theirs, now(), Step::Bridge);
        assert!(!rotation.should_follow(&theirs, now()));
        advance(OVERLAP).await;
        assert!(rotation.should_follow(&theirs, now()));
        assert_eq!(rotation.step(&theirs, now() + 29 * DAY), None);
        for lapsed in [now() + 31 * DAY, now() - 2 * DAY] {
            assert!(!rotation.should_follow(&theirs, lapsed));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_replica_that_missed_a_rotation_does_not_bring_the_old_ca_back() {
        let (mut rotation, _) = start();
        let keyring = Keyring::of(ca());
        rotation.see_published(&keyring.trusted());
        assert_eq!(rotation.step(&keyring, now()), None);
        assert!(rotation.should_follow(&keyring, now()));
    }
}
