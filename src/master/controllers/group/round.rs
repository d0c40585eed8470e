//! Computes the members of all NodeFeatureGroups in one pass over the nodes.

use std::{collections::BTreeMap, sync::Arc};

use tokio_util::sync::CancellationToken;

use crate::{
    master::{
        cache::{BudgetedRow, GroupRow, Store, oldest_first},
        controllers::overruns::Overruns,
        key::ObjectKey,
    },
    rules::{self, GroupMatch, RuleError, budget::SharedBudget},
};

/// The nodes that one version of a group should list.
pub struct Members {
    /// The group as it was when they were computed.
    pub group: Arc<GroupRow>,
    /// In name order.
    pub nodes: Vec<Arc<str>>,
}

impl Members {
    /// Whether `group` still has the rules that these members came from, and lists other nodes.
    pub fn are_due_on(&self, group: &GroupRow) -> bool {
        let listed = group.members.iter().map(String::as_str);
        group.has_same_spec(&self.group)
            && group.rules.as_ref().is_ok_and(|it| it.refusal().is_none())
            && !listed.eq(self.nodes.iter().map(Arc::as_ref))
    }
}

/// Computes the members of each group that is neither unreadable nor refused, and refuses those
/// that prove to be over budget. If too little is known of a node, its memberships stay as they
/// are. The result is incomplete if `cancel` was cancelled.
pub fn compute(
    store: &Store,
    cancel: &CancellationToken,
    warn: impl Fn(&GroupRow, &RuleError),
) -> BTreeMap<ObjectKey, Members> {
    let rows = store.cache.groups.values();
    let mut groups: Vec<_> = (oldest_first(rows.iter().map(Arc::as_ref)).into_iter())
        .filter(|(_, rules)| rules.refusal().is_none())
        .map(|(row, rules)| (row, rules, Vec::new()))
        .collect();
    if groups.is_empty() {
        return BTreeMap::new();
    }
    let mut names = store.cache.nodes.names();
    names.sort_unstable();
    let mut overruns = Overruns::default();
    let reads_labels = groups
        .iter()
        .any(|(_, rules, _)| rules.reads(crate::features::NODE_LABEL_SET));
    for name in names.into_iter().map(Arc::<str>::from) {
        let inputs = store.inputs(&name);
        let is_silent = inputs.report_source().is_none();
        let is_unknown = is_silent || inputs.has_unreadable_object();
        let is_incomplete = is_unknown || !store.cache.features.holds().is_empty();
        let features = if reads_labels {
            inputs.features_with_labels()
        } else {
            inputs.features()
        };
        let features = features.filter(|_| !is_unknown);
        let (mut budget, mut over_budget) = (SharedBudget::new(GroupRow::LIMITS), Vec::new());
        for (row, rules, nodes) in groups.iter_mut().take_while(|_| !cancel.is_cancelled()) {
            let key = &row.subject.key;
            let matched = features.as_ref().map_or(GroupMatch::No, |features| {
                let membership = rules::membership(rules, features, &mut budget, &key.namespace);
                // Any namespace may publish NodeFeatures, and must not get a group refused by that.
                if membership.over_budget.is_some() {
                    let (own, spare) = (inputs.worker_features(), &mut budget.clone());
                    let without = rules::membership(rules, &own, spare, &key.namespace);
                    over_budget.extend(without.over_budget.map(|why| (key.clone(), why)));
                }
                membership.errors.iter().for_each(|error| warn(row, error));
                membership.matched
            });
            let is_member = match matched {
                GroupMatch::Yes => true,
                GroupMatch::No => is_incomplete && row.members.contains(&*name),
                GroupMatch::Unknown => row.members.contains(&*name),
            };
            nodes.extend(is_member.then(|| name.clone()));
        }
        let confirmed = overruns.confirm(&name, over_budget);
        if !confirmed.is_empty() {
            store.cache.refuse_groups(&rows, &confirmed);
            groups.retain(|(row, ..)| !confirmed.contains_key(&row.subject.key));
            if groups.is_empty() {
                break;
            }
        }
    }
    let mut nodes: BTreeMap<_, _> = (groups.into_iter())
        .map(|(row, _, nodes)| (&row.subject.key, nodes))
        .collect();
    let members = |group: &Arc<GroupRow>| {
        let (key, nodes) = nodes.remove_entry(&group.subject.key)?;
        let group = group.clone();
        Some((key.clone(), Members { group, nodes }))
    };
    rows.iter().filter_map(members).collect()
}
