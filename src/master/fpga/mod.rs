//! Lets pods ask for FPGAs by name. Every replica follows the [`mappings`] and serves the
//! [`webhook`]; the leader keeps the API server's [`trust`] in it current.

pub mod mappings;
pub mod review;
mod rewrite;
mod trust;
mod webhook;

use std::sync::Arc;

use kube::{Client, core::DeserializeGuard};
use rustls::ServerConfig;
use tokio::task::JoinSet;

use self::mappings::{Entry, MappingKind, Mappings};
use super::{
    cache::{Cache, watch::Optional},
    leader::Leadership,
    server::tls::TlsFlags,
};
use crate::{
    api::fpga::{AcceleratorFunction, FpgaRegion},
    ops::listener::{ListenAddress, ListenError, Listener},
};

#[derive(Debug, clap::Args)]
pub struct FpgaFlags {
    /// Where the webhook is served that gives pods FPGAs by name [default: nowhere]
    #[arg(long, value_name = "ADDRESS")]
    fpga_webhook_listen: Option<ListenAddress>,
}

/// Adds its tasks, if the flag is given. Its watches count among the master's from this call on.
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
    let follower = |kind| {
        let mappings = mappings.clone();
        move |change| mappings.apply(kind, change)
    };
    tasks.spawn(watches.follow(
        client.clone(),
        Optional::IfNotInstalled,
        |object: DeserializeGuard<AcceleratorFunction>| Entry::of_function(&object),
        follower(MappingKind::Function),
    ));
    tasks.spawn(watches.follow(
        client.clone(),
        Optional::IfNotInstalled,
        |object: DeserializeGuard<FpgaRegion>| Entry::of_region(&object),
        follower(MappingKind::Region),
    ));
    tasks.spawn(webhook::serve(listener, tls, mappings, watches.clone()));
    tasks.spawn(trust::keep(
        client.clone(),
        cache.namespace.clone(),
        leadership.clone(),
        tls_flags.poll_interval(),
    ));
    Ok(())
}
