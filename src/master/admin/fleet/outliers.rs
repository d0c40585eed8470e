//! Finds the nodes that differ from the others of their pool.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
};

use tonic::Status;

use super::{
    FleetNode, copies_of,
    facts::{self, FactKind, Facts},
};
use crate::{
    api::v1::{self, NodeSample},
    features::{FeatureSet, SetState},
    master::admin::format::{count, quotable, suggestion},
    text::shorten,
};

const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
/// Of two nodes that differ, neither is the odd one.
const MIN_POOL: usize = 3;
/// A [`FactKind::Size`] within one part in this many of the pool's median counts as the same.
const SIZE_TOLERANCE: u64 = 50;
const MAX_OUTLIERS: usize = 200;
const MAX_DIFFERENCES: usize = 20;
const MAX_TEXT_BYTES: usize = 256;

/// Nodes that have the same facts, by name.
type Variant<'a> = (Facts, Vec<&'a str>);

/// One way in which some nodes differ.
struct Finding<'a> {
    nodes: Vec<&'a str>,
    is_lack: bool,
    difference: v1::Difference,
}

pub fn outliers(nodes: &[FleetNode], by: &str) -> Result<v1::OutliersResponse, Status> {
    check_label(nodes, by)?;
    let [mut alone, mut unknown, mut silent] = <[NodeSample; 3]>::default();
    for node in nodes {
        match &node.features {
            None => silent.add(&node.name),
            Some(features) if features.unknown().next().is_some() => unknown.add(&node.name),
            Some(_) => {}
        }
    }
    let (mut response, mut outliers) = (v1::OutliersResponse::default(), Vec::new());
    for (pool, members) in pools(nodes, by) {
        if !is_comparable(pool, &members) {
            alone.merge(&NodeSample::of(
                &members.iter().map(|it| &it.name).collect::<Vec<_>>(),
            ));
            continue;
        }
        (response.nodes, response.pools) =
            (response.nodes + count(members.len()), response.pools + 1);
        // What follows from one cause, such as the parts of a kernel's version, is one line.
        let mut by_nodes = BTreeMap::<_, Vec<_>>::new();
        for finding in findings(&members, |_| true) {
            by_nodes
                .entry(finding.nodes)
                .or_default()
                .push((finding.is_lack, finding.difference));
        }
        outliers.extend(by_nodes.into_iter().map(|(names, mut differences)| {
            differences.sort_by_key(|(is_lack, _)| !is_lack);
            v1::Outlier {
                pool: shorten(pool, MAX_TEXT_BYTES),
                pool_size: count(members.len()),
                nodes: Some(NodeSample::of(&names)),
                lacks_hardware: differences.iter().any(|it| it.0),
                omitted: count(differences.len().saturating_sub(MAX_DIFFERENCES)),
                differences: differences
                    .into_iter()
                    .take(MAX_DIFFERENCES)
                    .map(|it| it.1)
                    .collect(),
            }
        }));
    }
    outliers.sort_by_key(|it| {
        (
            !it.lacks_hardware,
            it.nodes.as_ref().map(|nodes| nodes.count),
        )
    });
    let omitted = count(outliers.len().saturating_sub(MAX_OUTLIERS));
    outliers.truncate(MAX_OUTLIERS);
    Ok(v1::OutliersResponse {
        outliers,
        omitted,
        alone: Some(alone),
        unknown: Some(unknown),
        silent: Some(silent),
        ..response
    })
}

/// How many nodes have fewer of some device than most of their default pool.
pub fn count_lacking_hardware(nodes: &[FleetNode]) -> usize {
    let pools = pools(nodes, "")
        .into_iter()
        .filter(|(pool, members)| is_comparable(pool, members));
    let findings = pools.flat_map(|(_, members)| findings(&members, |set| set.instances.is_some()));
    findings
        .filter(|it| it.is_lack)
        .flat_map(|it| it.nodes)
        .collect::<BTreeSet<_>>()
        .len()
}

fn check_label(nodes: &[FleetNode], label: &str) -> Result<(), Status> {
    if label.is_empty()
        || nodes.is_empty()
        || nodes.iter().any(|it| it.view.labels.contains_key(label))
    {
        return Ok(());
    }
    let known: BTreeSet<_> = nodes.iter().flat_map(|it| it.view.labels.keys()).collect();
    let known: Vec<_> = known.into_iter().cloned().collect();
    Err(Status::not_found(format!(
        "no node has the label \"{}\"{}",
        quotable(label),
        suggestion(label, &known)
    )))
}

/// The nodes that have features, by the name of their pool. Those without one are in the pool `""`.
fn pools<'a>(nodes: &'a [FleetNode], by: &str) -> BTreeMap<&'a str, Vec<&'a FleetNode>> {
    let mut pools = BTreeMap::<_, Vec<_>>::new();
    for node in nodes {
        let Some(features) = &node.features else {
            continue;
        };
        let label = |key| node.view.labels.get(key).map(String::as_str);
        let pool = match by {
            // k3s and RKE2 give their own name as every node's instance type.
            "" => label(INSTANCE_TYPE)
                .filter(|it| !["k3s", "rke2"].contains(it))
                .or_else(|| features.get("system.dmiid")?.attribute("product_name")),
            _ => label(by),
        };
        pools
            .entry(pool.unwrap_or_default())
            .or_default()
            .push(node);
    }
    pools
}

/// Nodes without a pool may have nothing in common.
fn is_comparable(pool: &str, members: &[&FleetNode]) -> bool {
    !pool.is_empty() && members.len() >= MIN_POOL
}

/// Compares the pool in [`facts::LABELS`], and in the sets that are `wanted`.
fn findings<'a>(pool: &[&'a FleetNode], wanted: impl Fn(&FeatureSet) -> bool) -> Vec<Finding<'a>> {
    let mut sets = BTreeSet::new();
    for features in pool.iter().filter_map(|node| node.features.as_ref()) {
        sets.extend(
            features
                .iter()
                .filter(|(_, state)| matches!(state, SetState::Found(set) if wanted(set)))
                .map(|(name, _)| name),
        );
    }
    let mut findings = Vec::new();
    for set in sets.into_iter().filter(|set| facts::is_compared(set)) {
        findings.extend(compare(&variants_of(set, pool)));
    }
    for label in facts::LABELS {
        let variant = |node: &&'a FleetNode| {
            let value = node.view.labels.get(label)?.clone();
            Some((
                [((FactKind::Value, label.into()), value)].into(),
                vec![node.name.as_str()],
            ))
        };
        findings.extend(compare(
            &pool.iter().filter_map(variant).collect::<Vec<_>>(),
        ));
    }
    findings
}

/// Leaves out the nodes on which the set is unknown, and those that may only not report it.
fn variants_of<'a>(set: &str, pool: &[&'a FleetNode]) -> Vec<Variant<'a>> {
    let copies = copies_of(set, pool.iter().copied());
    let device_count = |copy: &FeatureSet| facts::devices(copy).count();
    let mut weights = HashMap::<_, usize>::new();
    for (copy, names) in &copies {
        *weights.entry(device_count(copy)).or_default() += names.len();
    }
    let usual_count = weights
        .into_iter()
        .max_by_key(|&(devices, nodes)| (nodes, devices))
        .map(|it| it.0);
    let variant = |(copy, names)| {
        let mut facts = facts::of_set(set, copy);
        facts.retain(|(kind, _), _| {
            *kind != FactKind::DeviceValues || Some(device_count(copy)) == usual_count
        });
        (facts, names)
    };
    let mut variants: Vec<_> = copies.into_iter().map(variant).collect();
    if facts::OPTIONAL_HARDWARE.contains(&set) {
        let without = pool
            .iter()
            .filter(|it| it.has_worker && it.state_of(set) == Some(&SetState::Absent));
        variants.push((Facts::new(), without.map(|it| it.name.as_str()).collect()));
    }
    variants
}

fn compare<'a>(variants: &[Variant<'a>]) -> Vec<Finding<'a>> {
    let mut by_fact = BTreeMap::<_, BTreeMap<&str, Vec<usize>>>::new();
    for (index, (facts, _)) in variants.iter().enumerate() {
        for (fact, value) in facts {
            by_fact
                .entry(fact)
                .or_default()
                .entry(value)
                .or_default()
                .push(index);
        }
    }
    let weight = |indexes: &[usize]| {
        indexes
            .iter()
            .map(|&it| variants[it].1.len())
            .sum::<usize>()
    };
    let all: usize = variants.iter().map(|it| it.1.len()).sum();
    let mut findings = Vec::new();
    for (fact @ (kind, feature), mut values) in by_fact {
        let with_fact: usize = values.values().map(|it| weight(it)).sum();
        let absent = if *kind == FactKind::Count { "0" } else { "" };
        let without = if *kind == FactKind::DeviceValues {
            0
        } else {
            all - with_fact
        };
        // If most nodes are without the fact, nobody needs their names.
        let is_rare = without > with_fact;
        if without > 0 && !is_rare {
            let others = (0..variants.len()).filter(|&it| !variants[it].0.contains_key(fact));
            values.entry(absent).or_default().extend(others);
        }
        if *kind == FactKind::Size {
            merge_near_median(&mut values, weight);
        }
        let number = |value: &str| value.parse::<u64>().ok();
        // In a tie the higher count is the usual one. For other facts it is the value of the first node,
        // so that all facts of a pool that is half way through an upgrade agree.
        let rank = |value, indexes: &[usize]| {
            let first_node = indexes
                .iter()
                .filter_map(|&it| variants[it].1.first())
                .min();
            let amount = number(value).filter(|_| *kind == FactKind::Count);
            (weight(indexes), amount, Reverse(first_node))
        };
        let commonest = values.iter().max_by_key(|(value, it)| rank(value, it));
        let (usual, most) = match commonest {
            Some((&value, indexes)) if !is_rare => (value, weight(indexes)),
            Some(_) => (absent, without),
            None => continue,
        };
        let compared = with_fact + without;
        // Where most nodes have a value of their own, none is odd, unless it lacks devices.
        let is_unique = most == 1 || (most * 2 <= compared && values.len() * 2 > compared);
        let is_lack = |value: &str| {
            let with_more = values
                .iter()
                .filter(|(other, _)| number(other) > number(value));
            *kind == FactKind::Count
                && number(value) < number(usual)
                && with_more.map(|(_, it)| weight(it)).sum::<usize>() * 2 > compared
        };
        for (&value, indexes) in values.iter().filter(|(value, _)| **value != usual) {
            if is_unique && !is_lack(value) {
                continue;
            }
            let mut nodes: Vec<_> = indexes
                .iter()
                .flat_map(|&it| variants[it].1.iter().copied())
                .collect();
            nodes.sort_unstable();
            findings.push(Finding {
                nodes,
                is_lack: is_lack(value),
                difference: v1::Difference {
                    feature: shorten(feature, MAX_TEXT_BYTES),
                    value: shorten(value, MAX_TEXT_BYTES),
                    usual: shorten(usual, MAX_TEXT_BYTES),
                },
            });
        }
    }
    findings
}

fn merge_near_median(values: &mut BTreeMap<&str, Vec<usize>>, weight: impl Fn(&[usize]) -> usize) {
    let mut sizes: Vec<_> = values
        .iter()
        .filter_map(|(&text, it)| Some((text.parse::<u64>().ok()?, text, weight(it))))
        .collect();
    sizes.sort_unstable();
    let mut left = sizes.iter().map(|it| it.2).sum::<usize>().div_ceil(2);
    let reaches_half = |it: &&(_, _, usize)| {
        left = left.saturating_sub(it.2);
        left == 0
    };
    let Some(&(median, usual, _)) = sizes.iter().find(reaches_half) else {
        return;
    };
    let near = sizes
        .iter()
        .filter(|it| it.0.abs_diff(median) <= median / SIZE_TOLERANCE);
    let merged = near
        .filter_map(|it| values.remove(it.1))
        .flatten()
        .collect();
    values.insert(usual, merged);
}
