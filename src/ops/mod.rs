//! The operational parts that master and worker share: listeners, probes and metrics.

pub mod http;
pub mod listener;
pub mod pre_auth;

/// The version of this build.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
