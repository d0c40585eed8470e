//! Lets workers log in at full speed when the cluster signs with a key that its JWKS does not list.
//!
//! The ID of such a key is learned from a token that has passed its review. Anyone can put that ID
//! in a forged token, and only a review tells the two apart. So reviews that pass cost nothing,
//! and each that does not takes up a slot for some time. One address gets only some of the slots.

use std::{net::IpAddr, sync::Arc, time::Duration};

use dashmap::{DashMap, DashSet};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};
use tracing::warn;

use super::token::Jwt;
use crate::text;

const SLOTS: usize = 64;
const SLOTS_PER_ADDRESS: usize = 8;
/// How long a review that did not pass keeps its slot. So there are at most 8 of those a second,
/// and 1 from each address.
const PENALTY: Duration = Duration::from_secs(8);
/// How long a caller waits for a slot.
const MAX_WAIT: Duration = Duration::from_secs(1);

/// The signing keys that cannot be checked here, and the limits on reviews of their tokens.
pub struct UnlistedKeys {
    ids: DashSet<String>,
    slots: Arc<Semaphore>,
    /// Calls whose address is not known share the key `None`.
    slots_by_address: DashMap<Option<IpAddr>, Arc<Semaphore>>,
}

/// Permission for one review. Unless [`Self::passed`] is called, it stays taken for [`PENALTY`]
/// after it is dropped. That includes a caller who hangs up before the review has ended.
pub struct ReviewSlot(Option<[OwnedSemaphorePermit; 2]>);

impl Default for UnlistedKeys {
    fn default() -> Self {
        Self {
            ids: DashSet::new(),
            slots: Arc::new(Semaphore::new(SLOTS)),
            slots_by_address: DashMap::new(),
        }
    }
}

impl UnlistedKeys {
    /// Remembers the key of a worker's token that has passed its review.
    pub fn learn(&self, jwt: &Jwt<'_>) {
        if self.ids.insert(jwt.key_id().into()) {
            warn!(
                key = text::showable(jwt.key_id(), 128),
                "the cluster signs tokens with a key that cannot be checked with /openid/v1/jwks, so only a TokenReview can expose a forged one"
            );
        }
    }

    /// Returns a slot if `jwt` names a key that has been learned, and one is free soon.
    pub async fn slot(&self, jwt: &Jwt<'_>, address: Option<IpAddr>) -> Option<ReviewSlot> {
        if !self.ids.contains(jwt.key_id()) {
            return None;
        }
        let create = || Arc::new(Semaphore::new(SLOTS_PER_ADDRESS));
        let of_address = (self.slots_by_address.entry(address).or_insert_with(create)).clone();
        let acquire = async {
            let own = of_address.acquire_owned().await.ok()?;
            let shared = self.slots.clone().acquire_owned().await.ok()?;
            Some(ReviewSlot(Some([own, shared])))
        };
        timeout(MAX_WAIT, acquire).await.ok()?
    }

    /// Drops the entries of addresses that neither have a slot nor wait for one.
    pub fn sweep(&self) {
        (self.slots_by_address).retain(|_, slots| Arc::strong_count(slots) > 1);
    }
}

impl ReviewSlot {
    /// Frees the slot at once.
    pub fn passed(mut self) {
        self.0 = None;
    }
}

impl Drop for ReviewSlot {
    fn drop(&mut self) {
        if let Some(permits) = self.0.take() {
            tokio::spawn(async move {
                sleep(PENALTY).await;
                drop(permits);
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use data_encoding::BASE64URL_NOPAD;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn failed_reviews_are_limited_by_address_and_in_all_and_those_that_pass_are_not() {
        let header = BASE64URL_NOPAD.encode(br#"{"alg":"RS256","kid":"k"}"#);
        let token = format!("{header}.{}.", BASE64URL_NOPAD.encode(b"{}"));
        let (keys, jwt) = (UnlistedKeys::default(), Jwt::parse(&token).unwrap());
        let slot = |host: u8| keys.slot(&jwt, Some([10, 0, 0, host].into()));
        assert!(slot(0).await.is_none());
        keys.learn(&jwt);

        for host in 1..=8 {
            for _ in 0..100 {
                slot(0).await.unwrap().passed();
            }
            for _ in 0..SLOTS_PER_ADDRESS {
                drop(slot(host).await.unwrap());
            }
            if host == 1 {
                keys.sweep();
                assert!(slot(1).await.is_none());
            }
        }
        assert!(slot(0).await.is_none());
        sleep(PENALTY).await;
        assert!(slot(1).await.is_some());
    }
}
