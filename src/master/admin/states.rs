//! The states that admins' answers give as text.

use super::outages::Outage;

/// The state of a node. If several apply, `admin nodes` shows the first.
#[derive(Clone, Copy)]
pub enum NodeState {
    /// There is a worker of this name, but no Node.
    Unregistered,
    Failed,
    Silent,
    /// The brake holds one of its changes.
    Held,
    Outage(Outage),
    Updating,
    Queued,
    /// No other state applies.
    Current,
}

impl NodeState {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Unregistered => "unregistered",
            Self::Failed => "failed",
            Self::Silent => "silent",
            Self::Held => "held",
            Self::Outage(outage) => outage.name(),
            Self::Updating => "updating",
            Self::Queued => "queued",
            Self::Current => "current",
        }
    }
}

/// The name of each state that a node can be in, in the order of `NodeState`.
pub const STATES: [&str; 11] = [
    NodeState::Unregistered.name(),
    NodeState::Failed.name(),
    NodeState::Silent.name(),
    NodeState::Held.name(),
    Outage::Down.name(),
    Outage::Flapping.name(),
    Outage::Missing.name(),
    Outage::Unreachable.name(),
    NodeState::Updating.name(),
    NodeState::Queued.name(),
    NodeState::Current.name(),
];

/// Which worker the master has a node's report from.
#[derive(Clone, Copy)]
pub enum WorkerLink {
    Connected,
    /// The master still has the last report.
    Disconnected,
    /// The NodeFeature of NFD's worker is used instead.
    Nfd,
    None,
}

impl WorkerLink {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Connected => "connected",
            Self::Disconnected => "disconnected",
            Self::Nfd => "nfd",
            Self::None => "none",
        }
    }
}

#[derive(Clone, Copy)]
pub enum GpuHealth {
    Healthy,
    Unhealthy,
    /// No connected worker reports the GPU.
    Unknown,
}

impl GpuHealth {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Unhealthy => "unhealthy",
            Self::Unknown => "unknown",
        }
    }
}
