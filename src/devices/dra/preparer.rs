//! Prepares and unprepares one claim at a time: the I/O around [`PreparedClaims`].
//!
//! [`PreparedClaims`]: super::claims::PreparedClaims

use std::{path::PathBuf, sync::Arc, time::Duration};

use kube::Client;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout_at},
};
use tracing::warn;

use super::{
    allocation::{Allocation, AllocationError},
    claims::{GrantedDevice, SettingChanges},
    file::ClaimsFile,
    offer::{ClaimConfigs, DraOffer},
    runtime,
};
use crate::devices::holders::ClaimRef;

/// How long a claim waits for a starting worker, or for a holder that has just ended. After a
/// refusal, the kubelet takes up to 90 s to ask again.
const PATIENCE: Duration = Duration::from_secs(10);
const VERIFY_INTERVAL: Duration = Duration::from_secs(5);

pub struct Preparer {
    pub driver: &'static str,
    pub node: String,
    pub host_root: PathBuf,
    /// The error is why there is no access to the API server.
    pub client: Result<Client, String>,
    pub file: ClaimsFile,
    /// It changes only under the lock of `file`.
    pub offers: watch::Receiver<Option<Arc<DraOffer>>>,
    /// Asks the provider for a new offer.
    pub recheck: Arc<Notify>,
}

impl Preparer {
    pub async fn prepare(&self, claim: &ClaimRef) -> Result<Vec<GrantedDevice>, String> {
        let asked_at = Instant::now();
        self.recheck.notify_one();
        let allocation = Allocation::get(&self.client.clone()?, self.driver, claim).await;
        let allocation = allocation.map_err(|error| error.to_string())?;
        if let Some(cause) = runtime::why_cdi_is_off(&self.host_root).await {
            return Err(cause);
        }

        let (mut offers, deadline) = (self.offers.clone(), Instant::now() + PATIENCE);
        let mut cause = "the node's GPUs are not known yet".to_owned();
        loop {
            let mut locked = self.file.lock().await?;
            let offer = offers.borrow_and_update().clone();
            if let Some(offer) = offer.filter(|it| it.checked_at >= asked_at) {
                match locked.claims.prepare(&allocation, &self.node, &offer) {
                    Ok((devices, changes)) => {
                        locked.save().await?;
                        drop(locked);
                        return self.apply(&*offer.configs, changes).await.map(|()| devices);
                    }
                    Err(refusal) if refusal.may_end_soon() => cause = refusal.to_string(),
                    Err(refusal) => return Err(refusal.to_string()),
                }
            }
            drop(locked);
            if !matches!(timeout_at(deadline, offers.changed()).await, Ok(Ok(()))) {
                return Err(cause);
            }
        }
    }

    /// Needs neither the API server nor the GPUs' driver. A setting that cannot be undone stays on
    /// record, and is undone for the device's next claim.
    pub async fn unprepare(&self, claim: &ClaimRef) -> Result<(), String> {
        let resets = self.file.lock().await?.claims.resets_for(claim);
        let offer = self.offers.borrow().clone();
        if let Some(offer) = offer
            && let Err(cause) = self.apply(&*offer.configs, resets).await
        {
            warn!(%claim, "{cause}; the next claim of that device will try again");
        }
        let mut locked = self.file.lock().await?;
        locked.claims.remove(claim);
        locked.save().await?;
        self.recheck.notify_one();
        Ok(())
    }

    async fn apply(
        &self,
        configs: &dyn ClaimConfigs,
        changes: SettingChanges,
    ) -> Result<(), String> {
        for (uuid, setting) in changes {
            configs.apply(&uuid, setting.as_deref()).await?;
            if setting.is_none() {
                let mut locked = self.file.lock().await?;
                locked.claims.forget_setting(&uuid);
                locked.save().await?;
            }
        }
        Ok(())
    }

    /// Never returns. As a rule no claim is in doubt, and the API server is asked nothing.
    pub async fn keep_verifying(&self) {
        loop {
            if let Err(cause) = self.verify().await {
                tracing::debug!("{cause}");
            }
            sleep(VERIFY_INTERVAL).await;
        }
    }

    async fn verify(&self) -> Result<(), String> {
        let doubtful = self.file.lock().await?.claims.to_verify();
        for claim in doubtful {
            let allocation = match Allocation::get(&self.client.clone()?, self.driver, &claim).await
            {
                Err(error @ AllocationError::Unreadable(_)) => return Err(error.to_string()),
                answer => answer
                    .ok()
                    .filter(|it| it.devices.iter().all(|it| it.pool == self.node)),
            };
            let mut locked = self.file.lock().await?;
            locked.claims.verify(&claim, allocation.as_ref());
            locked.save().await?;
            self.recheck.notify_one();
        }
        Ok(())
    }
}
