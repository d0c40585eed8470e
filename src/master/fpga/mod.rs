//! Lets pods ask for FPGAs by name. Every replica watches the [`mappings`] and serves the
//! [`webhook`]. The leader also keeps the webhook's [`ca_bundle`] current, so that the API server
//! trusts it.

mod ca_bundle;
pub mod mappings;
pub mod review;
mod rewrite;
mod webhook;

use std::sync::Arc;

use kube::{Client, core::DeserializeGuard};
use rustls::ServerConfig;
use tokio::task::JoinSet;

use self::mappings::{MappingEntry, MappingKind, Mappings};
use super::{
    cache::{Cache, quota::Unlimited, reflector, watch::TolerateListError},
    leader::Leadership,
    server::tls::TlsFlags,
};
use crate::{
    api::fpga::{AcceleratorFunction, FpgaRegion},
    ops::listener::{ListenAddress, ListenError, Listener},
};

/// The flags of the FPGA webhook.
#[derive(Debug, clap::Args)]
pub struct FpgaFlags {
    /// Where to serve the webhook that lets pods ask for FPGAs by name [default: nowhere]
    #[arg(long, value_name = "ADDRESS")]
    fpga_webhook_listen: Option<ListenAddress>,
}

/// Spawns the webhook's tasks, if `--fpga-webhook-listen` is set. From this call on, the master
/// counts as loaded only once the webhook's watches are too.
pub(super) fn start(
    flags: &FpgaFlags,
    tls_flags: &TlsFlags,
    tls: &ServerConfig,
    client: &Client,
    cache: &Cache,
    leadership: &Leadership,
    tasks: &mut JoinSet<()>,
) -> Result<(), ListenError> {
    let Some(address) = flags.fpga_webhook_listen else {
        return Ok(());
    };
    let listener = Listener::bind(address, "--fpga-webhook-listen")?;
    let watches = &cache.watches;
    let mappings = Arc::new(Mappings::default());
    let handler = |kind| {
        let mappings = mappings.clone();
        move |change| mappings.apply(kind, change)
    };
    tasks.spawn(reflector::follow(
        watches,
        client.clone(),
        TolerateListError::IfNotInstalled,
        |object: DeserializeGuard<AcceleratorFunction>| MappingEntry::of_function(&object),
        Unlimited,
        handler(MappingKind::Function),
    ));
    tasks.spawn(reflector::follow(
        watches,
        client.clone(),
        TolerateListError::IfNotInstalled,
        |object: DeserializeGuard<FpgaRegion>| MappingEntry::of_region(&object),
        Unlimited,
        handler(MappingKind::Region),
    ));
    tasks.spawn(webhook::serve(listener, tls, mappings, watches.clone()));
    tasks.spawn(ca_bundle::keep_current(
        client.clone(),
        cache.namespace.clone(),
        leadership.clone(),
        tls_flags.poll_interval(),
    ));
    Ok(())
}
