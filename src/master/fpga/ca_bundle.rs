//! Keeps the webhook's `caBundle` equal to the CAs that are published for workers, so that the
//! overlap of a CA rotation covers the API server too.

use std::time::Duration;

use k8s_openapi::{ByteString, api::admissionregistration::v1::MutatingWebhookConfiguration};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::{
    api::cluster::{self, CallError, FIELD_MANAGER},
    master::{
        leader::Leadership,
        server::tls::{self, TlsError},
    },
    queue::{Backoff, Retries},
};

const CONFIGURATION: &str = "nodemark-fpga";
/// How often a standby checks whether it has become the leader.
const STANDBY_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
enum CaBundleError {
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("no CA is published; give --tls-ca-file, or set it yourself")]
    NoCa,
}

/// Updates the `caBundle` every `interval` while this master leads, and never returns. It polls
/// because the master's RBAC role allows only reading this one object.
pub async fn keep_current(
    client: Client,
    namespace: String,
    leadership: Leadership,
    interval: Duration,
) {
    let mut retries = Retries::new(Backoff::RECONNECT);
    let mut last_error = None;
    loop {
        // This is not a job of the pool, because the CA still rotates during a pause, and the API
        // server must go on trusting the webhook.
        let delay = match leadership.while_leading(update(&client, &namespace)).await {
            None => STANDBY_INTERVAL,
            Some(Ok(())) => {
                last_error = None;
                retries.reset();
                interval
            }
            Some(Err(error)) => {
                let cause = error.to_string();
                if last_error.as_ref() != Some(&cause) {
                    warn!(
                        cause,
                        "cannot update the caBundle of MutatingWebhookConfiguration {CONFIGURATION}"
                    );
                }
                last_error = Some(cause);
                retries.next_delay().min(interval)
            }
        };
        sleep(delay).await;
    }
}

async fn update(client: &Client, namespace: &str) -> Result<(), CaBundleError> {
    let configurations = Api::<MutatingWebhookConfiguration>::all(client.clone());
    let configuration = cluster::call(configurations.get(CONFIGURATION)).await?;
    let bundle = tls::published_bundle(client, namespace).await?;
    if bundle.is_empty() {
        return Err(CaBundleError::NoCa);
    }
    let bundle = Some(ByteString(bundle.into()));
    let webhooks = configuration.webhooks.unwrap_or_default();
    if (webhooks.iter()).all(|webhook| webhook.client_config.ca_bundle == bundle) {
        return Ok(());
    }
    let webhooks: Vec<_> = (webhooks.iter())
        .map(|webhook| json!({"name": webhook.name, "clientConfig": {"caBundle": bundle}}))
        .collect();
    let metadata = json!({"resourceVersion": configuration.metadata.resource_version});
    let patch = Patch::Strategic(json!({"metadata": metadata, "webhooks": webhooks}));
    let params = PatchParams::apply(FIELD_MANAGER);
    cluster::call(configurations.patch(CONFIGURATION, &params, &patch)).await?;
    info!("set the caBundle of MutatingWebhookConfiguration {CONFIGURATION}");
    Ok(())
}
