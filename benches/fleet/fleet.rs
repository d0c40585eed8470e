//! Connects the simulated workers to a master.

use std::{ffi::OsString, time::Duration};

use anyhow::Result;
pub use nodemark::bench::Fleet;

use crate::{cluster::Cluster, machines};

/// The flags with which `node`'s worker reaches `master`.
pub fn connection_flags(cluster: &Cluster, master: &str, node: &str) -> [OsString; 6] {
    [
        "--master".into(),
        master.into(),
        "--token-file".into(),
        cluster.token_file(node).into(),
        "--ca-file".into(),
        cluster.path("nodemark-ca.crt").into(),
    ]
}

/// Stops any running workers, and then starts all of them, `gap` apart.
pub async fn connect(
    fleet: &mut Fleet,
    cluster: &Cluster,
    master: &str,
    gap: Duration,
) -> Result<()> {
    let worker = |index| {
        let node = machines::name(index);
        let flags = connection_flags(cluster, master, &node);
        (node, flags.into())
    };
    fleet.connect(worker, gap).await
}
