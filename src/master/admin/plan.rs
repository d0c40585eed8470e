//! What would change on the Nodes under other rules, or under those in force.

use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::{
    misspelt_sets::SetNamesInCluster, nodes::NodeQueries, plan_summary::PlanSummary,
    proposal::Proposal,
};
use crate::{
    api::v1,
    files::config,
    master::config::{MasterConfig, Settings},
    master::controllers::{
        node::{context::DecisionContext, decision::decide},
        overruns::{Overruns, over_budget},
    },
};

/// Decides every node under the proposed rules, against a copy of the brake's counts.
pub fn plan(
    nodes: &NodeQueries,
    request: &v1::PlanRequest,
    cancel: &CancellationToken,
) -> Result<v1::PlanResponse, Status> {
    let (store, cache) = (&nodes.store, &nodes.store.cache);
    let mut proposal = Proposal::new(store, request, cancel)?;
    let settings = proposed_settings(cache.settings(), request, &mut proposal.warnings)?;
    let deleted_features = cache.features.being_deleted();
    let counts = Mutex::new(nodes.brake.counts.lock().clone());
    let (now, instant, mut overruns) = (Timestamp::now(), Instant::now(), Overruns::default());
    let (mut summary, mut sets) = (
        PlanSummary::new(cache.daemon_sets.all()),
        SetNamesInCluster::new(&proposal.rules.rows),
    );
    let mut unreported = v1::NodeSample::default();
    let mut names = cache.nodes.names();
    names.sort_unstable();
    for name in names {
        if cancel.is_cancelled() {
            return Err(Status::cancelled("the caller no longer waits for the plan"));
        }
        let inputs = store.inputs_under(&name, settings.clone(), &deleted_features);
        let Some(node) = &inputs.node else { continue };
        if inputs.worker.report.is_none() {
            unreported.add(&name);
        }
        sets.add(&inputs);
        let memory = nodes.memories.get(&name, node);
        let context = DecisionContext {
            cache,
            rules: &proposal.rules,
            counts: &counts,
            now,
            instant,
        };
        let comparison = decide(&name, node, &inputs, memory, &context).comparison;
        proposal.refuse(&overruns.confirm(&name, over_budget(&comparison.target.desired)));
        summary.add(
            &name,
            node,
            &comparison,
            inputs.changes_to_show(&comparison, &cache.tracking),
        );
    }

    let rows = &proposal.rules.rows;
    let mut plan = summary.finish(rows.iter().flat_map(|row| row.rules.problems()));
    plan.warnings.extend(proposal.warnings);
    plan.warnings.extend(sets.warnings(rows, false));
    if let Some(cause) = cache.daemon_sets.list_error() {
        (plan.warnings).push(format!(
            "DaemonSets were not checked, since they cannot be listed: {cause}"
        ));
    }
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

fn proposed_settings(
    current: Arc<Settings>,
    request: &v1::PlanRequest,
    warnings: &mut Vec<String>,
) -> Result<Arc<Settings>, Status> {
    let Some(text) = &request.master_config else {
        return Ok(current);
    };
    let parsed = config::parse::<MasterConfig>("the proposed config", text.as_bytes());
    let file = parsed
        .map_err(|error| Status::invalid_argument(error.to_string()))?
        .unwrap_or_default();
    warnings.extend(file.warnings);
    Ok(Arc::new(Settings::new(&file.value, &current.flags)))
}
