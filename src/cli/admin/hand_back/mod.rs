//! `nodemark admin hand-back`: the way back to NFD.
//!
//! NFD's master removes from a Node everything that no NodeFeature accounts for, and NFD's worker
//! and GFD may publish theirs at any time after that master starts. So `start` writes NodeFeatures
//! that account for everything in the meantime, and `finish` deletes each once it is no longer
//! needed. Both write with the admin's credential, since our master is not allowed to create
//! NodeFeatures.

mod bridge;
mod finish;
mod objects;
mod start;

pub use self::{finish::finish, start::start};
use crate::features::names;

/// How many nodes are handled at once.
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
    /// Once NFD runs, delete the temporary NodeFeatures of each node that no longer needs them; needs no master
    #[arg(long)]
    pub finish: bool,
    /// With --finish: comma-separated keys that NFD does not set, and that the Nodes may lose
    #[arg(
        long,
        value_name = "KEYS",
        value_delimiter = ',',
        conflicts_with = "nfd_namespace"
    )]
    drop: Vec<String>,
}
