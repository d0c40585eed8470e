//! Groups nodes by what they have in one set.

use std::{
    borrow::Cow,
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
};

use tonic::Status;

use super::{FleetNode, copies_of};
use crate::{
    api::v1::{self, NodeSample},
    features::{BUILT_IN_SETS, FeatureSet, Packed, SetState},
    master::admin::format::{count, quotable, suggestion},
    rules::Conditions,
    text::shorten,
};

const MAX_GROUPS: usize = 200;
const MAX_CONDITIONS: usize = 32;
const MAX_VALUE_BYTES: usize = 512;

pub fn query(nodes: &[FleetNode], request: &v1::QueryRequest) -> Result<v1::QueryResponse, Status> {
    if request.conditions.len() > MAX_CONDITIONS {
        return Err(Status::invalid_argument(format!(
            "give at most {MAX_CONDITIONS} conditions"
        )));
    }
    let conditions = Conditions::parse(&request.conditions).map_err(Status::invalid_argument)?;
    let (set, element) = split_target(nodes, request.target.trim())?;
    let copies = copies_of(set, nodes.iter());
    for name in element.into_iter().chain(conditions.names()) {
        check_element(set, name, &copies)?;
    }
    let counts_devices = element.is_none() && copies.iter().any(|(it, _)| it.instances.is_some());

    let mut groups = HashMap::<Cow<str>, NodeSample>::new();
    let [mut without, mut unknown, mut silent] = <[NodeSample; 3]>::default();
    for (copy, names) in &copies {
        let sample = NodeSample::of(names);
        match values(copy, element, &conditions) {
            None => unknown.merge(&sample),
            Some(values) if values.is_empty() => without.merge(&sample),
            Some(values) => values
                .into_iter()
                .for_each(|value| groups.entry(value).or_default().merge(&sample)),
        }
    }
    for node in nodes {
        let sample = match node.state_of(set) {
            Some(SetState::Found(_)) => continue,
            Some(SetState::Absent) => &mut without,
            Some(SetState::Unknown(_)) => &mut unknown,
            None => &mut silent,
        };
        sample.merge(&NodeSample::of(&[&node.name]));
    }

    let mut groups = Vec::from_iter(groups);
    groups.sort_unstable_by(|a, b| (Reverse(a.1.count), &a.0).cmp(&(Reverse(b.1.count), &b.0)));
    let group = |(value, nodes): (Cow<str>, _)| v1::QueryGroup {
        value: shorten(&value, MAX_VALUE_BYTES),
        nodes: Some(nodes),
    };
    Ok(v1::QueryResponse {
        grouped_by: match element {
            Some(_) => "values",
            None if counts_devices => "devices",
            None => "elements",
        }
        .into(),
        omitted: count(groups.len().saturating_sub(MAX_GROUPS)),
        groups: groups.into_iter().take(MAX_GROUPS).map(group).collect(),
        without: Some(without),
        unknown: Some(unknown),
        silent: Some(silent),
    })
}

/// Splits `target` after the longest name of a set, since both parts may have dots.
fn split_target<'a>(
    nodes: &[FleetNode],
    target: &'a str,
) -> Result<(&'a str, Option<&'a str>), Status> {
    let features = nodes.iter().filter_map(|node| node.features.as_ref());
    let mut sets = BTreeSet::from(BUILT_IN_SETS);
    sets.extend(features.flat_map(|it| it.iter().map(|(name, _)| name)));
    let mut ends = target
        .match_indices('.')
        .map(|(at, _)| at)
        .chain([target.len()])
        .rev();
    if let Some(end) = ends.find(|&end| sets.contains(&target[..end])) {
        return Ok((
            &target[..end],
            target.get(end + 1..).filter(|it| !it.is_empty()),
        ));
    }
    let typed = target
        .match_indices('.')
        .nth(1)
        .map_or(target, |(at, _)| &target[..at]);
    let sets: Vec<_> = sets.into_iter().map(String::from).collect();
    Err(Status::not_found(format!(
        "no node has the set \"{}\"{}",
        quotable(typed),
        suggestion(typed, &sets)
    )))
}

/// An element that no node has is more likely misspelt than of interest.
fn check_element(set: &str, name: &str, copies: &[(&FeatureSet, Vec<&str>)]) -> Result<(), Status> {
    let names = || copies.iter().flat_map(|(copy, _)| element_names(copy));
    if copies.is_empty() || names().any(|it| it == name) {
        return Ok(());
    }
    let known: Vec<_> = names()
        .collect::<BTreeSet<_>>()
        .into_iter()
        .map(String::from)
        .collect();
    Err(Status::not_found(format!(
        "no node has \"{}\" in {}{}",
        quotable(name),
        quotable(set),
        suggestion(name, &known)
    )))
}

fn element_names(set: &FeatureSet) -> impl Iterator<Item = &str> {
    let maps = set.attributes.iter().chain(set.instances.iter().flatten());
    set.flag_names().chain(maps.flat_map(Packed::keys))
}

/// The groups that a node with `set` is in. `None` if a condition cannot be applied.
fn values<'a>(
    set: &'a FeatureSet,
    element: Option<&str>,
    conditions: &Conditions,
) -> Option<BTreeSet<Cow<'a, str>>> {
    if let Some(instances) = &set.instances {
        let mut devices = Vec::new();
        for device in instances {
            devices.extend(conditions.accept_device(device)?.then_some(device));
        }
        return Some(match element {
            Some(name) => devices
                .iter()
                .filter_map(|it| it.get(name))
                .map(Cow::from)
                .collect(),
            None => [devices.len().to_string().into()].into(),
        });
    }
    if !conditions.accept_elements(set)? {
        return Some(BTreeSet::new());
    }
    let Some(name) = element else {
        let attributes = set
            .attributes
            .iter()
            .flat_map(Packed::iter)
            .map(|(name, value)| format!("{name}={value}").into());
        return Some(set.flag_names().map(Cow::from).chain(attributes).collect());
    };
    let flag = set
        .flags
        .as_ref()
        .is_some_and(|it| it.contains(name))
        .then_some("true");
    Some(
        set.attribute(name)
            .or(flag)
            .map(Cow::from)
            .into_iter()
            .collect(),
    )
}
