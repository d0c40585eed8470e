//! Labels that a worker cannot decide on, and that should stay on the Node as they are.

use super::OriginKind;
use crate::text::showable;

/// The most holds in a report, and the most keys in one hold.
const MAX_COUNT: usize = 50;
const MAX_TEXT_BYTES: usize = 400;
/// The most bytes in the keys of all of a report's holds together.
const MAX_KEY_BYTES: usize = 16 << 10;

/// A worker's request that the master keep some labels as they are on the Node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LabelHold {
    /// The part of the worker that would give the labels, named as in [`super::Origin::source`].
    pub source: String,
    /// Patterns for the labels' keys, with no namespace added. `*` matches any text.
    pub keys: Vec<String>,
    pub reason: String,
}

impl LabelHold {
    /// Escapes `holds` and brings them within the limits. A hold that does not fit is replaced by a
    /// wider one, never dropped, so that the labels stay protected.
    pub fn bounded(mut holds: Vec<Self>) -> Vec<Self> {
        if holds.len() > MAX_COUNT {
            let reason = format!(
                "there are over {MAX_COUNT} mistakes, such as: {}",
                holds[0].reason
            );
            let any = |kind: OriginKind| Self {
                source: kind.any(),
                keys: vec!["*".into()],
                reason: reason.clone(),
            };
            holds = vec![any(OriginKind::WorkerRule), any(OriginKind::FeatureFile)];
        }
        let mut room = MAX_KEY_BYTES;
        for hold in &mut holds {
            hold.source = showable(&hold.source, MAX_TEXT_BYTES);
            hold.reason = showable(&hold.reason, MAX_TEXT_BYTES);
            match room.checked_sub(hold.keys.iter().map(String::len).sum()) {
                Some(left) if hold.keys.len() <= MAX_COUNT => room = left,
                _ => hold.keys = vec!["*".into()],
            }
        }
        holds
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_a_limit_more_is_held_and_never_less() {
        let hold = |keys: usize| LabelHold {
            source: "features.d/a".into(),
            keys: vec!["key".into(); keys],
            reason: "a\nb".into(),
        };
        let bounded = LabelHold::bounded(vec![hold(MAX_COUNT), hold(MAX_COUNT + 1)]);
        assert_eq!(
            (bounded[0].keys.len(), &*bounded[0].reason),
            (MAX_COUNT, "a\\nb")
        );
        assert_eq!(bounded[1].keys, ["*"]);
        let bounded = LabelHold::bounded(vec![hold(1); MAX_COUNT + 1]);
        let sources: Vec<_> = bounded.iter().map(|hold| &hold.source).collect();
        assert_eq!(sources, ["worker rule ", "features.d/"]);
    }
}
