//! The rules as they would be after the changes that a plan proposes. They draw on the same budget
//! as they would in the cluster.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use tokio_util::sync::CancellationToken;
use tonic::Status;

use crate::{
    api::{
        nfd::{self, NodeFeatureRuleSpec},
        v1,
    },
    features::names,
    master::{
        cache::{RuleRow, RuleSnapshot, Store, fit, refuse},
        key::ObjectKey,
    },
    rules::{budget::OverBudget, filter::ItemKind},
    text,
};

/// The cluster's rules, with a request's additions and deletions applied.
pub struct Proposal {
    pub rules: RuleSnapshot,
    pub warnings: Vec<String>,
}

impl Proposal {
    pub fn new(
        store: &Store,
        request: &v1::PlanRequest,
        cancel: &CancellationToken,
    ) -> Result<Self, Status> {
        let deleted = store.cache.rules.being_deleted();
        let names = request
            .delete
            .iter()
            .chain(request.apply.iter().map(|it| &it.name));
        let mut assumed_known: BTreeSet<ObjectKey> =
            names.map(|name| name.as_str().into()).collect();
        assumed_known.extend(deleted.iter().cloned());
        let current = store.rules_assuming_known(&assumed_known);
        let rows = current.rows.into_iter();
        let mut rules: BTreeMap<_, _> =
            rows.map(|row| (row.rules.name().to_owned(), row)).collect();
        if let Some(name) = request
            .delete
            .iter()
            .find(|&name| !rules.contains_key(name))
        {
            let hint = names::hint(name, rules.keys().map(String::as_str));
            return Err(Status::not_found(format!(
                "there is no NodeFeatureRule \"{}\"{hint}",
                quotable(name)
            )));
        }
        let before = rules.clone();
        // Rules that are already deleted are left out too, since their grace period is about to
        // end.
        for name in request
            .delete
            .iter()
            .chain(deleted.iter().map(|key| &key.name))
        {
            rules.remove(name);
        }

        let specs = request
            .apply
            .iter()
            .map(|object| decode(object, &request.delete));
        let specs = specs.collect::<Result<Vec<_>, _>>()?;
        let written: Vec<_> = specs.iter().flat_map(|spec| &spec.rules).collect();
        for (object, spec) in request.apply.iter().zip(&specs) {
            let before = before.get(&object.name).map(Arc::as_ref);
            let row = RuleRow::proposed(&object.name, &spec.rules, before);
            rules.insert(object.name.clone(), Arc::new(row));
        }
        let fitted = fit(rules.values().map(Arc::as_ref)).take_while(|_| !cancel.is_cancelled());
        for (key, row) in fitted.collect::<Vec<_>>() {
            rules.insert(key.name, Arc::new(row));
        }

        let settings = store.cache.settings();
        let without_effect = (settings.policy.disabled.iter())
            .filter(|&&kind| written.iter().any(|rule| gives(rule, kind)))
            .map(|kind| {
                format!(
                    "the rules' {}s have no effect: {}",
                    kind.name(),
                    kind.why_disabled()
                )
            });
        Ok(Self {
            rules: RuleSnapshot {
                rows: rules.into_values().collect(),
                cancel: Some(cancel.clone()),
                ..current
            },
            warnings: without_effect.collect(),
        })
    }

    /// Refuses objects on all further nodes, as the leader would.
    pub fn refuse(&mut self, over_budget: &BTreeMap<ObjectKey, OverBudget>) {
        if over_budget.is_empty() {
            return;
        }
        let rows = &mut self.rules.rows;
        let mut refused: BTreeMap<_, _> = refuse(rows, rows, over_budget).into_iter().collect();
        for row in rows {
            if let Some(replacement) = refused.remove(&row.subject.key) {
                *row = Arc::new(replacement);
            }
        }
    }
}

fn decode(object: &v1::RuleObject, deleted: &[String]) -> Result<NodeFeatureRuleSpec, Status> {
    let invalid = |why: &str| {
        Status::invalid_argument(format!(
            "NodeFeatureRule \"{}\": {}",
            quotable(&object.name),
            quotable(why)
        ))
    };
    names::parse_dns_name(&object.name).map_err(invalid)?;
    if deleted.contains(&object.name) {
        return Err(invalid("it cannot be both applied and deleted"));
    }
    serde_json::from_str(&object.spec).map_err(|error| invalid(&error.to_string()))
}

/// Whether `rule` has any output of `kind`.
fn gives(rule: &nfd::Rule, kind: ItemKind) -> bool {
    match kind {
        ItemKind::Label => !rule.labels.is_empty() || !rule.labels_template.is_empty(),
        ItemKind::Annotation => !rule.annotations.is_empty(),
        ItemKind::Resource => !rule.extended_resources.is_empty(),
        ItemKind::Taint => !rule.taints.is_empty(),
    }
}

fn quotable(text: &str) -> String {
    text::escape(&text::shorten(text, 253))
}
