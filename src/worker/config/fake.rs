//! The section `sources.fake`, with its built-in values.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::features::Attributes;

/// `sources.fake`. As in NFD, maps add to the built-in values and lists replace them.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct FakeConfig {
    /// Labels that the source `fake` gives, beside `fakefeature1` to `fakefeature3`.
    labels: Attributes,
    /// The set `fake.flag`.
    pub flag_features: Vec<String>,
    /// What the set `fake.attribute` has, beside `attr_1` to `attr_3`.
    attribute_features: Attributes,
    /// The set `fake.instance`.
    pub instance_features: Vec<Attributes>,
}

impl Default for FakeConfig {
    fn default() -> Self {
        let instance = |name: &str, values: &[&str]| {
            let mut instance = numbered("attr_", values);
            instance.insert("name".into(), name.into());
            instance
        };
        Self {
            labels: Attributes::new(),
            flag_features: ["flag_1", "flag_2", "flag_3"].map(String::from).into(),
            attribute_features: Attributes::new(),
            instance_features: vec![
                instance("instance_1", &["true", "false", "10", "foobar"]),
                instance("instance_2", &["true", "true", "100"]),
                instance("instance_3", &[]),
            ],
        }
    }
}

impl FakeConfig {
    pub fn labels(&self) -> Attributes {
        let mut labels = numbered("fakefeature", &["true"; 3]);
        labels.extend(self.labels.clone());
        labels
    }

    pub fn attributes(&self) -> Attributes {
        let mut attributes = numbered("attr_", &["true", "false", "10"]);
        attributes.extend(self.attribute_features.clone());
        attributes
    }
}

fn numbered(prefix: &str, values: &[&str]) -> Attributes {
    let pair = |(&value, number): (&&str, usize)| (format!("{prefix}{number}"), value.to_owned());
    values.iter().zip(1..).map(pair).collect()
}
