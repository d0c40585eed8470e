//! The node's devices: their labels, their health, and handing them to pods.
//!
//! Each kind of device is a [`provider::Provider`] in a module of its own, and one line of
//! [`PROVIDERS`]. The other modules know no vendor:
//!
//! - [`plugin_server`] serves each provider's [`resource`]s to the kubelet, and [`cdi`] writes specs.
//! - [`dra`] hands GPUs to pods by claims instead. Both listen on [`sockets`] in the kubelet's folder.
//! - [`faults`] keeps hardware errors across restarts, some of which come from the [`kernel_log`].
//! - [`holders`] keeps a GPU from being handed out in two ways at once.
//! - [`commands`] runs what admins send through the master.
//! - [`admin_choices`] keeps the config and the [`cordons`] that admins have chosen for the node.
//! - [`publisher`] enforces those cordons, and sends the master the GPU list and the devices' [`health`].
//! - [`registry`] makes providers of the flags, and [`running`] starts them and merges their outputs.

mod admin_choices;
mod boot;
mod cdi;
mod commands;
mod cordons;
mod dra;
pub mod faults;
mod fpga;
mod health;
pub mod holders;
pub mod kernel_log;
pub mod nvidia;
mod plugin_server;
mod provider;
mod publisher;
mod rdma;
mod registry;
mod resource;
mod running;
mod sockets;
pub mod status;
mod volumes;

#[cfg(any(test, fuzzing))]
pub use self::rdma::PortScan;
use self::registry::Registration;
pub use self::{
    commands::Release,
    plugin_server::PluginMetrics,
    provider::{DeviceFindings, ProviderContext, ProviderError, WorkerMode},
    registry::{GpuProviders, OfflineProviders, WorkerProviders},
    running::RunningDevices,
};

/// Every kind of device. If two offer a resource of the same name, the earlier one has it.
const PROVIDERS: &[Registration] = &[
    Registration::gpus::<nvidia::NvidiaProvider>(nvidia::NAME),
    Registration::plugin::<volumes::VolumeProvider>("volumes"),
    Registration::plugin::<fpga::FpgaProvider>("fpga"),
    Registration::monitor::<rdma::RdmaProvider>(rdma::NAME),
];

/// The subcommands that providers add to `nodemark`, for processes that run beside the worker.
pub type ProviderCommand = nvidia::NvidiaCommand;
