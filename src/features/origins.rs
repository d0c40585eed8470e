//! Where a worker's labels are from, in the form of a set, so that it travels and is shared as one.
//!
//! Each instance is a run of labels: `source`, `labels` (a line each), and for those that are not
//! asked for after all, `outcome` and `reason`. A line is a key, then a tab and the value, unless
//! that is the one in the report or was never asked for. So nodes that differ only in their labels'
//! values have the same set.

use super::{Attributes, FeatureSet, Packed};
use crate::text::{shorten, showable};

/// With more than this, a report says nothing of origins. They must never cost it its place.
const MAX_BYTES: usize = 256 << 10;
const MAX_TEXT_BYTES: usize = 400;

/// One source's wish for one label.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub source: String,
    pub key: String,
    pub value: Option<String>,
    /// If the worker does not pass the wish on: an outcome as in a `Claim`, and the reason.
    pub rejection: Option<(String, String)>,
}

/// `labels` are those in the report.
pub fn pack(origins: &[Origin], labels: &Attributes) -> Option<FeatureSet> {
    let tidy = |text: &str| showable(text, MAX_TEXT_BYTES);
    let line = |origin: &Origin| match &origin.value {
        Some(value) if origin.rejection.is_none() && labels.get(&origin.key) != Some(value) => {
            format!("{}\t{}", tidy(&origin.key), tidy(value))
        }
        _ => tidy(&origin.key),
    };
    let runs = origins.chunk_by(|a, b| (&a.source, &a.rejection) == (&b.source, &b.rejection));
    let instance = |run: &[Origin]| {
        let first = run.first()?;
        let lines: Vec<_> = run.iter().map(line).collect();
        let mut instance = Attributes::from([
            ("source".into(), tidy(&first.source)),
            ("labels".into(), lines.join("\n")),
        ]);
        if let Some((outcome, reason)) = &first.rejection {
            instance.insert("outcome".into(), outcome.clone());
            instance.insert("reason".into(), tidy(reason));
        }
        Some(instance)
    };
    let set = FeatureSet::of_instances(runs.filter_map(instance).collect());
    is_small(set.instances.as_ref()?).then_some(set)
}

/// In the order in which they apply. `set` is a worker's word, and may be anything.
pub fn unpack(set: &FeatureSet, labels: &Packed) -> Vec<Origin> {
    let mut origins = Vec::new();
    let instances = set.instances.as_deref().filter(|all| is_small(all));
    for instance in instances.unwrap_or_default() {
        let field = |name| Some(shorten(instance.get(name)?, MAX_TEXT_BYTES));
        let rejection =
            field("outcome").map(|outcome| (outcome, field("reason").unwrap_or_default()));
        for line in instance.get("labels").unwrap_or_default().lines() {
            let (key, value) = match line.split_once('\t') {
                Some((key, value)) => (key, Some(value.into())),
                None => (
                    line,
                    labels
                        .get(line)
                        .filter(|_| rejection.is_none())
                        .map(Into::into),
                ),
            };
            origins.push(Origin {
                source: field("source").unwrap_or_default(),
                key: key.into(),
                value,
                rejection: rejection.clone(),
            });
        }
    }
    origins
}

/// The keys that each source asks for, in the order in which they apply. Nothing is copied.
pub fn keys_by_source(
    set: &FeatureSet,
) -> impl Iterator<Item = (&str, impl Iterator<Item = &str>)> {
    let runs = set.instances.iter().flatten();
    runs.filter(|run| run.get("outcome").is_none()).map(|run| {
        let lines = run.get("labels").unwrap_or_default().lines();
        let keys = lines.map(|line| line.split_once('\t').map_or(line, |(key, _)| key));
        (run.get("source").unwrap_or_default(), keys)
    })
}

fn is_small(instances: &[Packed]) -> bool {
    // Unpacked, each line has a copy of its source and its reason.
    const MIN_LINE_BYTES: usize = 64;
    let lines = instances
        .iter()
        .flat_map(Packed::iter)
        .flat_map(|(_, text)| text.lines());
    lines
        .map(|line| line.len().max(MIN_LINE_BYTES))
        .sum::<usize>()
        <= MAX_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    fn origin(source: &str, key: &str, value: &str) -> Origin {
        Origin {
            source: source.into(),
            key: key.into(),
            value: Some(value.into()),
            rejection: None,
        }
    }

    #[test]
    fn nodes_that_differ_only_in_values_share_one_set() {
        let node = |serial: &str| {
            let dropped = Origin {
                value: None,
                rejection: Some(("dropped".into(), "why".into())),
                ..origin("b", "other", "")
            };
            let origins = [
                origin("a", "serial", "old"),
                origin("b", "serial", serial),
                dropped,
            ];
            let labels = Attributes::from([("serial".into(), serial.into())]);
            let packed = pack(&origins, &labels).unwrap();
            assert_eq!(unpack(&packed, &labels.into()), origins);
            packed
        };
        assert_eq!(node("1"), node("2"));
    }

    #[test]
    fn too_many_origins_are_left_out_whole() {
        let many = vec![origin("a", "key", "x"); 5000];
        assert_eq!(pack(&many, &Attributes::new()), None);
        let lines = Attributes::from([("labels".into(), "k\n".repeat(5000))]);
        let set = FeatureSet::of_instances(vec![lines]);
        assert_eq!(unpack(&set, Packed::none()), []);
    }
}
