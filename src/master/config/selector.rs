//! Label selectors, as `kubectl get -l` takes them.

use std::str::FromStr;

use serde::Deserialize;

use crate::{features::names, rules::node::SharedMap, text};

const MAX_BYTES: usize = 4096;

/// Selects the labels that meet all of its requirements. An empty selector selects everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct NodeSelector(Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Requirement {
    written: String,
    key: String,
    /// The values that match; `None` if any value does.
    values: Option<Vec<String>>,
    is_negated: bool,
}

impl NodeSelector {
    pub fn matches(&self, labels: &SharedMap) -> bool {
        self.first_unmet(labels).is_none()
    }

    /// The keys that the labels must have.
    pub fn required_keys(&self) -> impl Iterator<Item = &str> {
        let required = self.0.iter().filter(|it| !it.is_negated);
        required.map(|it| it.key.as_str())
    }

    /// The first requirement that `labels` do not meet, as it was written.
    pub fn first_unmet(&self, labels: &SharedMap) -> Option<&str> {
        let is_unmet = |requirement: &&Requirement| {
            let is_listed = |value| {
                requirement
                    .values
                    .as_ref()
                    .is_none_or(|all| all.contains(value))
            };
            labels.get(&requirement.key).is_some_and(is_listed) == requirement.is_negated
        };
        self.0.iter().find(is_unmet).map(|it| it.written.as_str())
    }
}

impl TryFrom<String> for NodeSelector {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl FromStr for NodeSelector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("the selector is longer than {MAX_BYTES} bytes"));
        }
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let mut is_in_set = false;
        let ends_requirement = |character| {
            is_in_set = character == '(' || (is_in_set && character != ')');
            character == ',' && !is_in_set
        };
        let requirements = text.split(ends_requirement).map(|written| {
            requirement(written.trim()).map_err(|cause| {
                let written = text::escape(&text::shorten(written.trim(), 320));
                format!(
                    "cannot read \"{written}\" in the selector: {cause}; write KEY, !KEY, KEY=VALUE, KEY!=VALUE, KEY in (A,B) or KEY notin (A,B)"
                )
            })
        });
        requirements.collect::<Result<_, _>>().map(Self)
    }
}

fn requirement(written: &str) -> Result<Requirement, names::SyntaxError> {
    let set = written.strip_suffix(')').and_then(|it| it.split_once('('));
    let set = set.and_then(|(head, values)| Some((head.trim().rsplit_once(' ')?, values)));
    let (key, values, is_negated) = match (set, written.split_once('=')) {
        (Some(((key, word @ ("in" | "notin")), values)), _) => {
            (key, Some(values.split(',').collect()), word == "notin")
        }
        (_, Some((key, value))) => key.strip_suffix('!').map_or_else(
            || {
                (
                    key,
                    Some(vec![value.strip_prefix('=').unwrap_or(value)]),
                    false,
                )
            },
            |key| (key, Some(vec![value]), true),
        ),
        (_, None) => match written.strip_prefix('!') {
            Some(key) => (key, None, true),
            None => (written, None, false),
        },
    };
    names::check_key(key.trim())?;
    let checked = |value: &str| names::check_value(value.trim()).map(|()| value.trim().into());
    let values = values.map(|values: Vec<_>| values.into_iter().map(checked).collect());
    Ok(Requirement {
        written: written.into(),
        key: key.trim().into(),
        values: values.transpose()?,
        is_negated,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::features::Attributes;

    #[test]
    fn selects_as_kubectl_does() {
        let labels = [("a.io/zone", "x"), ("empty", "")].map(|(k, v)| (k.into(), v.into()));
        let labels = Attributes::from(labels).into();
        let matches = |text: &str| text.parse().map(|it: NodeSelector| it.matches(&labels));
        let matching = "|a.io/zone|!no|a.io/zone = x|a.io/zone==x,empty=|no!=x|no notin (x)|a.io/zone in (y, x), !no";
        for text in matching.split('|') {
            assert_eq!(matches(text), Ok(true), "{text}");
        }
        for text in "no|!empty|a.io/zone!=x|no=|empty,a.io/zone notin(x,y)".split('|') {
            assert_eq!(matches(text), Ok(false), "{text}");
        }
        for text in ",|a,|=x|!a=b|a in (b|a on (b)|a=b=c|a b|a>1|é".split('|') {
            assert!(matches(text).is_err(), "{text}");
        }
    }
}
