//! Reads and writes the Secret and the ConfigMap that are both named `nodemark-ca`.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;

use super::{
    TlsError,
    keyring::{FORMAT, FORMAT_ANNOTATION, Keyring, bundle},
    x509::Certificate,
};
use crate::api::{
    cluster::{self, CallError, FIELD_MANAGER},
    dial::{CA_KEY, CA_OBJECT},
};

/// The client for the Secret that holds the CAs, and for the ConfigMap that publishes them.
pub struct CaStore {
    pub namespace: String,
    secrets: Api<Secret>,
    config_maps: Api<ConfigMap>,
}

impl CaStore {
    pub fn new(client: &Client, namespace: &str) -> Self {
        Self {
            namespace: namespace.into(),
            secrets: Api::namespaced(client.clone(), namespace),
            config_maps: Api::namespaced(client.clone(), namespace),
        }
    }

    pub async fn secret(&self) -> Result<Option<Secret>, TlsError> {
        let secret = cluster::call(self.secrets.get_opt(CA_OBJECT)).await;
        secret.map_err(self.error_for("read Secret"))
    }

    /// Stores `keyring`, unless the Secret has changed since it was `read`. Either way, returns the
    /// Secret as it now is.
    pub async fn store(
        &self,
        read: Option<&Secret>,
        keyring: &Keyring,
    ) -> Result<Secret, TlsError> {
        let mut data = keyring.data();
        let mut metadata = json!({"name": CA_OBJECT});
        if keyring.is_ours {
            metadata["annotations"] = json!({FORMAT_ANNOTATION: FORMAT});
        }
        let (manager, patch) = if let Some(read) = read {
            // Patch only the keys that change, so that the others keep the exact bytes that their
            // writer gave them.
            let before = Keyring::from_secret(read)
                .map(|it| it.data())
                .unwrap_or_default();
            data.retain(|name, value| before.get(name) != Some(value));
            metadata["resourceVersion"] = json!(read.metadata.resource_version);
            let changes = json!({"metadata": metadata, "data": data});
            (FIELD_MANAGER.into(), Patch::Merge(changes))
        } else {
            data.retain(|_, value| value.is_some());
            let whole = json!({"apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/tls", "metadata": metadata, "data": data});
            // RBAC can limit an apply by name, but not a create. With a unique field manager and
            // without force, this apply conflicts if another master has just stored a CA.
            let manager = format!("{FIELD_MANAGER}-{:016x}", fastrand::u64(..));
            (manager, Patch::Apply(whole))
        };
        let params = PatchParams::apply(&manager);
        let stored = match cluster::call(self.secrets.patch(CA_OBJECT, &params, &patch)).await {
            Err(error) if error.is_conflict() => cluster::call(self.secrets.get(CA_OBJECT)).await,
            stored => stored,
        };
        stored.map_err(self.error_for("write Secret"))
    }

    /// Returns the CAs in the ConfigMap, or an empty list if it is missing or damaged.
    pub async fn published(&self) -> Result<Vec<Certificate>, TlsError> {
        let map = cluster::call(self.config_maps.get_opt(CA_OBJECT)).await;
        let map = map.map_err(self.error_for("read ConfigMap"))?;
        let pem = map.and_then(|map| map.data?.remove(CA_KEY));
        Ok(Certificate::parse_pem(pem.unwrap_or_default().as_bytes()).unwrap_or_default())
    }

    /// Adds `needed` to the published CAs, and returns them all. It removes none, since another
    /// replica may be serving one: only the leader does that, with [`Self::publish`].
    pub async fn add(&self, needed: &[Certificate]) -> Result<Vec<Certificate>, TlsError> {
        let mut all = needed.to_vec();
        let published = self.published().await?;
        if needed.iter().all(|ca| published.contains(ca)) {
            return Ok(published);
        }
        all.extend(published.into_iter().filter(|ca| !needed.contains(ca)));
        self.publish(&all).await?;
        Ok(all)
    }

    /// Replaces the published CAs with `trusted`.
    pub async fn publish(&self, trusted: &[Certificate]) -> Result<(), TlsError> {
        let object = Patch::Apply(
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": CA_OBJECT}, "data": {CA_KEY: bundle(trusted)}}),
        );
        let params = PatchParams::apply(FIELD_MANAGER).force();
        let applied = cluster::call(self.config_maps.patch(CA_OBJECT, &params, &object)).await;
        applied.map_err(self.error_for("write ConfigMap"))?;
        tracing::info!(
            count = trusted.len(),
            "published the CAs in ConfigMap {CA_OBJECT}"
        );
        Ok(())
    }

    fn error_for(&self, action: &'static str) -> impl FnOnce(CallError) -> TlsError {
        move |cause| TlsError::Cluster {
            action,
            namespace: self.namespace.clone(),
            cause,
        }
    }
}
