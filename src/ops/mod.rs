//! What master and worker both need in order to be run: listeners, probes and metrics.

pub mod http;
pub mod listener;
pub mod pre_auth;

/// This release.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
