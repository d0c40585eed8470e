//! A driver for Dynamic Resource Allocation, for any vendor's GPUs.
//!
//! A provider makes an [`offer`], and the [`driver`] keeps the rest in step with it:
//!
//! - [`slice_writer`] publishes the [`slice`] from which the scheduler allocates.
//! - [`server`] answers the kubelet. For each claim, the [`preparer`] reads its [`allocation`], checks
//!   the container [`runtime`], and lets [`claims`] decide, under the lock of their [`file`].
//!
//! [`slice`]: mod@slice
//! [`file`]: mod@file

mod allocation;
mod claims;
mod driver;
mod file;
mod metrics;
mod offer;
mod preparer;
mod runtime;
mod server;
mod slice;
mod slice_writer;
#[cfg(test)]
mod tests;
mod wire;

pub use self::{
    driver::{ClaimHolders, Driver, DriverMode},
    metrics::DraMetrics,
    offer::{
        ClaimConfigs, DeviceState, DraDevice, DraOffer, HardwareId, OpaqueConfig, UUID_ATTRIBUTE,
    },
};
