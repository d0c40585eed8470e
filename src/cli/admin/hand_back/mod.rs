//! `nodemark admin hand-back`: the way back to NFD.
//!
//! NFD's master strips a Node of all that no NodeFeature accounts for, and its worker and GFD each
//! publish when they please. So `start` writes NodeFeatures that account for everything meanwhile,
//! and `finish` deletes each once it is no longer needed. Both write as the admin, since the master
//! may create no NodeFeature.

mod bridge;
mod finish;
mod objects;
mod start;

pub use self::{finish::finish, start::start};
use crate::features::names;

/// How many nodes are dealt with at once.
const PARALLELISM: usize = 10;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The namespace that NFD's master and workers will run in
    #[arg(
        long,
        value_name = "NAME",
        value_parser = names::parse_dns_name,
        required_unless_present = "finish",
        conflicts_with = "finish"
    )]
    nfd_namespace: Option<String>,
    /// Delete those NodeFeatures, from each node that loses nothing by it; needs no master
    #[arg(long)]
    pub finish: bool,
    /// With --finish: keys that NFD does not give, and that may go; joined by commas
    #[arg(
        long,
        value_name = "KEYS",
        value_delimiter = ',',
        conflicts_with = "nfd_namespace"
    )]
    drop: Vec<String>,
}
