//! `nodemark prune`.

mod preconditions;

use anyhow::{Context, ensure};

use super::output;
use crate::{
    api::cluster::{self, KubeconfigFlags, OwnNamespace},
    master::{
        InstanceName,
        prune::{self, topology},
    },
    text,
};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Show what would be removed, and write nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    instance: InstanceName,
    #[command(flatten)]
    namespace: OwnNamespace,
    #[command(flatten)]
    cluster: KubeconfigFlags,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = cluster::connect(&options.cluster).await?;
    let instance = options.instance.name.as_deref();
    if !options.dry_run {
        preconditions::ensure_no_hand_back(&client).await?;
        let namespace = options.namespace.resolve();
        preconditions::wait_for_masters_to_stop(&client, &namespace, instance).await?;
    }
    let verb = if options.dry_run {
        "would remove"
    } else {
        "removed"
    };
    let (mut pruned, mut failed) = (0, 0);
    let report = |node: prune::PrunedNode| {
        if let Some(error) = node.error {
            failed += 1;
            return output::warn(format!("cannot prune {}: {error}", node.name));
        }
        pruned += 1;
        let items = node
            .owned
            .iter()
            .map(|(kind, key)| format!("\n  {kind} {}", text::escape(key)));
        // A failure to print is ignored: it is no reason to leave the cluster half pruned.
        let _ = output::print(&format!(
            "{}: {verb} {}{}",
            node.name,
            node.owned.len(),
            items.collect::<String>()
        ));
    };
    let listed = prune::prune(&client, instance, options.dry_run, report).await;
    listed.context("cannot list the Nodes")?;
    let mut undeleted = 0;
    let report = |name: &str, result| match result {
        Ok(()) => _ = output::print(&format!("{name}: {verb} its NodeResourceTopology")),
        Err(error) => {
            undeleted += 1;
            output::warn(format!(
                "cannot delete NodeResourceTopology {name}: {error}"
            ));
        }
    };
    let listed = topology::prune(&client, instance, options.dry_run, report).await;
    ensure!(
        failed == 0,
        "{failed} of {} Nodes could not be pruned; run this again",
        pruned + failed
    );
    listed.context("the Nodes are pruned, but the NodeResourceTopologies cannot be listed")?;
    ensure!(
        undeleted == 0,
        "{undeleted} NodeResourceTopologies could not be deleted; run this again"
    );
    output::print(&format!(
        "Nodes {}pruned: {pruned}",
        if options.dry_run {
            "that would be "
        } else {
            ""
        }
    ))
}
