//! A node's NUMA zones: their limits on the wire, and the NodeResourceTopology that shows them.

mod object;
#[cfg(test)]
mod tests;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use prost::Message;

pub use self::object::{
    Attribute, Cost, NodeResourceTopology, TopologyContent, Zone, ZoneResource,
};
use super::v1;
use crate::{features::names, text};

pub const POLICY: &str = "topologyManagerPolicy";
pub const SCOPE: &str = "topologyManagerScope";
pub const FINGERPRINT: &str = "nodeTopologyPodsFingerprint";

/// The limit on the encoded size, which is a quarter of the limit on a message in the worker's
/// stream.
const MAX_BYTES: usize = 64 << 10;
/// The number of costs is the square of this. At all the limits together, the object is under 1 MB.
const MAX_ZONES: usize = 128;
/// The limit on resources in all zones together.
const MAX_RESOURCES: usize = 2048;
const MAX_ATTRIBUTES: usize = 32;

/// Why a topology is not published.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidTopology {
    #[error("it has {count} {what}; the limit is {limit}")]
    TooMany {
        what: &'static str,
        count: usize,
        limit: usize,
    },
    #[error("its zones are missing, repeated or out of order")]
    Zones,
    #[error("the costs of zone {0} are not one for each zone")]
    Costs(u32),
    #[error("\"{0}\" is not a name that a resource or an attribute can have")]
    Name(String),
    #[error("the amounts of {0} are above 2^63 - 1, or more is available than allocatable")]
    Amounts(String),
}

/// Validates a topology. The worker does so before it sends one, and the master when it receives
/// one.
pub fn check(topology: &v1::Topology) -> Result<(), InvalidTopology> {
    let zones = &topology.zones;
    let resources = || zones.iter().flat_map(|zone| &zone.resources);
    for (what, count, limit) in [
        ("zones", zones.len(), MAX_ZONES),
        ("resources", resources().count(), MAX_RESOURCES),
        ("attributes", topology.attributes.len(), MAX_ATTRIBUTES),
        ("bytes", topology.encoded_len(), MAX_BYTES),
    ] {
        if count > limit {
            return Err(InvalidTopology::TooMany { what, count, limit });
        }
    }
    if zones.is_empty() || !zones.is_sorted_by(|before, after| before.id < after.id) {
        return Err(InvalidTopology::Zones);
    }
    let has_wrong_costs = |zone: &&v1::Zone| ![0, zones.len()].contains(&zone.costs.len());
    if let Some(zone) = zones.iter().find(has_wrong_costs) {
        return Err(InvalidTopology::Costs(zone.id));
    }
    let mut all_names = (resources().map(|(name, _)| name)).chain(topology.attributes.keys());
    if let Some(name) = all_names.find(|name| names::check_key(name).is_err()) {
        return Err(InvalidTopology::Name(text::escape(&text::shorten(
            name, 80,
        ))));
    }
    for (name, amounts) in resources() {
        let largest = amounts.capacity.max(amounts.allocatable);
        if i64::try_from(largest).is_err() || amounts.available > amounts.allocatable {
            return Err(InvalidTopology::Amounts(name.clone()));
        }
    }
    Ok(())
}

impl From<&v1::Topology> for TopologyContent {
    fn from(topology: &v1::Topology) -> Self {
        let name = |zone: &v1::Zone| format!("node-{}", zone.id);
        let zone = |zone: &v1::Zone| Zone {
            name: name(zone),
            kind: "Node".into(),
            costs: (topology.zones.iter().zip(&zone.costs))
                .map(|(other, &cost)| Cost {
                    name: name(other),
                    value: cost.into(),
                })
                .collect(),
            resources: (zone.resources.iter())
                .map(|(name, amounts)| ZoneResource {
                    name: name.clone(),
                    capacity: decimal(amounts.capacity),
                    allocatable: decimal(amounts.allocatable),
                    available: decimal(amounts.available),
                })
                .collect(),
            ..Zone::default()
        };
        let attributes = &topology.attributes;
        let policy = attributes.get(POLICY).zip(attributes.get(SCOPE));
        Self {
            zones: topology.zones.iter().map(zone).collect(),
            attributes: (attributes.clone().into_iter())
                .map(|(name, value)| Attribute { name, value })
                .collect(),
            topology_policies: Vec::from_iter(
                policy.map(|(policy, scope)| legacy_policy_name(policy, scope)),
            ),
        }
    }
}

/// Formats `amount` as Kubernetes does a decimal quantity: 1000 is `1k`.
fn decimal(mut amount: u64) -> Quantity {
    let mut suffix = "";
    for larger in ["k", "M", "G", "T", "P", "E"] {
        if amount > 0 && amount.is_multiple_of(1000) {
            (amount, suffix) = (amount / 1000, larger);
        }
    }
    Quantity(format!("{amount}{suffix}"))
}

/// Combines policy and scope into the `topologyPolicies` value that older schedulers read.
fn legacy_policy_name(policy: &str, scope: &str) -> String {
    let policy = match policy {
        "single-numa-node" => "SingleNUMANode",
        "restricted" => "Restricted",
        "best-effort" => "BestEffort",
        _ => return "None".into(),
    };
    match scope {
        "pod" => format!("{policy}PodLevel"),
        "container" => format!("{policy}ContainerLevel"),
        _ => "None".into(),
    }
}
