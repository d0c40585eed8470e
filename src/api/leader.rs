//! How workers and admins find the leader among the masters: through its Lease.

use k8s_openapi::api::coordination::v1::Lease;

use super::dial::{Address, SERVICE_NAME};

/// The Lease's annotation that says where its holder listens, as `HOST:PORT`.
pub const ADDRESS_ANNOTATION: &str = "nodemark.io/address";

/// Each installation has a Lease of its own, in the master's namespace.
pub fn lease_name(instance: Option<&str>) -> String {
    instance.map_or_else(
        || SERVICE_NAME.into(),
        |instance| format!("{SERVICE_NAME}.{instance}"),
    )
}

/// Who holds a Lease.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseHolder {
    /// The pod's name, an underscore, and a suffix that is unique to the process.
    pub identity: String,
    pub address: Option<Address>,
}

impl LeaseHolder {
    pub fn of(lease: &Lease) -> Option<Self> {
        let identity = lease.spec.as_ref()?.holder_identity.clone()?;
        let annotations = lease.metadata.annotations.as_ref();
        (!identity.is_empty()).then(|| Self {
            identity,
            address: annotations.and_then(|all| all.get(ADDRESS_ANNOTATION)?.parse().ok()),
        })
    }

    /// The name of the holder's pod or, outside a pod, of its host.
    pub fn pod(&self) -> &str {
        let parts = self.identity.rsplit_once('_');
        parts.map_or(&self.identity, |(pod, _)| pod)
    }
}
