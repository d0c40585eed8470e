//! Keeps the webhook's `caBundle` the same as the CAs that workers are given, so a rotation's overlap
//! holds for the API server too.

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
    queue::Backoff,
};

const CONFIGURATION: &str = "nodemark-fpga";
/// How often a standby asks itself whether it leads.
const STANDBY_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
enum Trouble {
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("no CA is published; give --tls-ca-file, or set it yourself")]
    NoCa,
}

/// Runs for ever. It polls, as the certificates do, since the master may read only this one object.
pub async fn keep(client: Client, namespace: String, leadership: Leadership, interval: Duration) {
    let (mut last_trouble, mut failures) = (None, 0_u32);
    loop {
        // Not a job of the pool: a pause must not let a rotation lock the API server out.
        let pause = match leadership.while_leading(update(&client, &namespace)).await {
            None => STANDBY_INTERVAL,
            Some(Ok(())) => {
                (last_trouble, failures) = (None, 0);
                interval
            }
            Some(Err(trouble)) => {
                let cause = trouble.to_string();
                if last_trouble.as_ref() != Some(&cause) {
                    warn!(
                        cause,
                        "cannot keep the caBundle of MutatingWebhookConfiguration {CONFIGURATION}"
                    );
                }
                (last_trouble, failures) = (Some(cause), failures.saturating_add(1));
                Backoff::RECONNECT.delay(failures).min(interval)
            }
        };
        sleep(pause).await;
    }
}

async fn update(client: &Client, namespace: &str) -> Result<(), Trouble> {
    let configurations = Api::<MutatingWebhookConfiguration>::all(client.clone());
    let configuration = cluster::call(configurations.get(CONFIGURATION)).await?;
    let bundle = tls::published_bundle(client, namespace).await?;
    if bundle.is_empty() {
        return Err(Trouble::NoCa);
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
