//! What would change on the Nodes under other rules, or under those in force.

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::{nodes::NodeQueries, proposal::Proposal, tally::Tally, unknown_sets::KnownSets};
use crate::{
    api::v1,
    master::controllers::node::{context::Context, decision::decide},
};

pub fn plan(
    nodes: &NodeQueries,
    request: &v1::PlanRequest,
    cancel: &CancellationToken,
) -> Result<v1::PlanResponse, Status> {
    let (store, cache) = (&nodes.store, &nodes.store.cache);
    let proposal = Proposal::new(store, request, cancel)?;
    let deleted_features = cache.features.being_deleted();
    let context = Context {
        cache,
        rules: &proposal.rules,
        counts: &Mutex::new(nodes.brake.counts.lock().clone()),
        now: Timestamp::now(),
        instant: Instant::now(),
    };
    let (mut tally, mut sets) = (Tally::new(cache.daemon_sets.all()), KnownSets::default());
    let mut unreported = v1::NodeSample::default();
    let mut names = cache.nodes.names();
    names.sort_unstable();
    for name in names {
        if cancel.is_cancelled() {
            return Err(Status::cancelled("the caller no longer waits for the plan"));
        }
        let inputs = store.inputs_without(&name, &deleted_features);
        let Some(node) = &inputs.node else { continue };
        if inputs.worker.report.is_none() {
            unreported.add(&name);
        }
        inputs.each_features(|features| sets.add(features));
        let memory = nodes.memories.get(&name, node);
        let comparison = decide(&name, node, &inputs, memory, &context).comparison;
        tally.add(
            &name,
            node,
            &comparison,
            inputs.changes_to_show(&comparison, &cache.tracking),
        );
    }

    let rows = &proposal.rules.rows;
    let mut plan = tally.finish(rows.iter().flat_map(|row| row.rules.problems()));
    plan.warnings.extend(proposal.warnings);
    plan.warnings.extend(sets.warnings(rows, false));
    if let Some(cause) = cache.daemon_sets.why_unlisted() {
        (plan.warnings).push(format!(
            "DaemonSets were not checked, since they cannot be listed: {cause}"
        ));
    }
    let settings = cache.settings();
    plan.shadow = settings.shadow;
    if settings.shadow && unreported.count > 0 {
        plan.warnings.push(format!(
            "nodemark's worker has not reported on {unreported}, so only the rules are compared there"
        ));
    } else if !settings.shadow && !settings.publish {
        (plan.notes).push("noPublish is set, so none of this is written.".into());
    }
    Ok(plan)
}
