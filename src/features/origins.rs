//! Where a worker's labels are from. This is encoded as a feature set, so that it is uploaded and
//! deduplicated like any other set.
//!
//! Each instance describes consecutive labels from one source. It has the attributes `source` and
//! `labels` (one label in each line), and for rejected labels also `outcome` and `reason`. A line
//! is the label's key, followed by a tab and its value only if the label was accepted and then
//! overridden. So nodes that differ only in their labels' values share the same set.

use super::{Attributes, FeatureSet, Packed};
use crate::text::{shorten, showable};

/// Origins larger than this are omitted, so that they never make the master refuse a report for its
/// size.
const MAX_BYTES: usize = 256 << 10;
const MAX_TEXT_BYTES: usize = 400;

/// The part of a worker that a label is from. A report names it as text, such as `source pci`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OriginKind {
    /// A built-in source or a device provider.
    Source,
    WorkerRule,
    FeatureFile,
}

impl OriginKind {
    /// The text for the part of this kind that is called `name`.
    pub fn named(self, name: &str) -> String {
        format!("{}{name}", self.prefix())
    }

    /// The text that stands, in a hold, for every part of this kind.
    pub fn any(self) -> String {
        self.named("")
    }

    /// The reverse of [`Self::named`].
    pub fn parse(text: &str) -> Option<(Self, &str)> {
        [Self::Source, Self::WorkerRule, Self::FeatureFile]
            .into_iter()
            .find_map(|kind| Some((kind, text.strip_prefix(kind.prefix())?)))
    }

    fn prefix(self) -> &'static str {
        match self {
            Self::Source => "source ",
            Self::WorkerRule => "worker rule ",
            Self::FeatureFile => "features.d/",
        }
    }
}

/// One label that one source asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The text from [`OriginKind::named`]: `source NAME`, `worker rule "RULE" (LIST)` or `features.d/FILE`.
    pub source: String,
    pub key: String,
    pub value: Option<String>,
    /// Set if the worker left the label out of its report.
    pub rejection: Option<Rejection>,
}

/// Why an item that an input asks for does not apply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    pub outcome: ClaimOutcome,
    pub reason: String,
}

impl Rejection {
    /// The rejection of an item that a filter or a check has refused.
    pub fn dropped(reason: impl Into<String>) -> Self {
        Self {
            outcome: ClaimOutcome::Dropped,
            reason: reason.into(),
        }
    }
}

/// What became of one input's request for an item.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClaimOutcome {
    /// Its value is the desired one.
    Applied,
    /// A later input gives the same key.
    Overridden,
    /// A filter or a check refused it.
    Dropped,
    /// Its rule did not match.
    Unmatched,
    /// Its rule has an error.
    Failed,
    /// Its rule reads something that is unknown.
    Skipped,
    /// An outcome that only a newer worker knows. It is shown as the worker named it.
    Other(String),
}

impl ClaimOutcome {
    /// The outcome's name in reports and in the output of `explain`.
    pub fn name(&self) -> &str {
        match self {
            Self::Applied => "applied",
            Self::Overridden => "overridden",
            Self::Dropped => "dropped",
            Self::Unmatched => "unmatched",
            Self::Failed => "failed",
            Self::Skipped => "skipped",
            Self::Other(name) => name,
        }
    }

    /// The inverse of [`Self::name`].
    pub fn from_name(name: &str) -> Self {
        let known = [
            Self::Applied,
            Self::Overridden,
            Self::Dropped,
            Self::Unmatched,
            Self::Failed,
            Self::Skipped,
        ];
        let found = known.into_iter().find(|outcome| outcome.name() == name);
        found.unwrap_or_else(|| Self::Other(name.into()))
    }
}

/// Encodes `origins` as a set, or returns `None` if they are too large. `labels` are the report's.
pub fn pack(origins: &[Origin], labels: &Attributes) -> Option<FeatureSet> {
    let sanitize = |text: &str| showable(text, MAX_TEXT_BYTES);
    let line = |origin: &Origin| match &origin.value {
        Some(value) if origin.rejection.is_none() && labels.get(&origin.key) != Some(value) => {
            format!("{}\t{}", sanitize(&origin.key), sanitize(value))
        }
        _ => sanitize(&origin.key),
    };
    let runs = origins.chunk_by(|a, b| (&a.source, &a.rejection) == (&b.source, &b.rejection));
    let instance = |run: &[Origin]| {
        let first = run.first()?;
        let lines: Vec<_> = run.iter().map(line).collect();
        let mut instance = Attributes::from([
            ("source".into(), sanitize(&first.source)),
            ("labels".into(), lines.join("\n")),
        ]);
        if let Some(Rejection { outcome, reason }) = &first.rejection {
            instance.insert("outcome".into(), outcome.name().into());
            instance.insert("reason".into(), sanitize(reason));
        }
        Some(instance)
    };
    let set = FeatureSet::of_instances(runs.filter_map(instance).collect());
    is_small(set.instances.as_ref()?).then_some(set)
}

/// Decodes the origins, in the order in which they apply. `set` comes from a worker, and is not
/// trusted to be well formed or small.
pub fn unpack(set: &FeatureSet, labels: &Packed) -> Vec<Origin> {
    let mut origins = Vec::new();
    let instances = set.instances.as_deref().filter(|all| is_small(all));
    for instance in instances.unwrap_or_default() {
        let field = |name| Some(shorten(instance.get(name)?, MAX_TEXT_BYTES));
        let rejection = field("outcome").map(|outcome| Rejection {
            outcome: ClaimOutcome::from_name(&outcome),
            reason: field("reason").unwrap_or_default(),
        });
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
    // Each line counts as at least this much, because unpacking copies the source and the reason
    // into every line's `Origin`.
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
                rejection: Some(Rejection::dropped("why")),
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
    fn outcomes_keep_their_names_on_the_wire_and_an_unknown_one_is_passed_on() {
        for (name, outcome) in [
            ("dropped", ClaimOutcome::Dropped),
            ("unmatched", ClaimOutcome::Unmatched),
            ("failed", ClaimOutcome::Failed),
            ("skipped", ClaimOutcome::Skipped),
            ("newer", ClaimOutcome::Other("newer".into())),
        ] {
            let reason = "why".into();
            let origins = [Origin {
                value: None,
                rejection: Some(Rejection { outcome, reason }),
                ..origin("a", "key", "")
            }];
            let set = pack(&origins, &Attributes::new()).unwrap();
            assert!(set.instances.as_ref().unwrap()[0].has("outcome", name));
            assert_eq!(unpack(&set, Packed::none()), origins);
        }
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
