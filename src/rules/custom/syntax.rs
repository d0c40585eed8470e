//! The syntax of worker rules, including its short forms, and their conversion to ordinary rules.

use std::{collections::BTreeMap, fmt, marker::PhantomData};

use schemars::JsonSchema;
use serde::{
    Deserialize, Deserializer,
    de::{
        self, MapAccess, SeqAccess, Visitor,
        value::{MapAccessDeserializer, SeqAccessDeserializer},
    },
};
use serde_json::Value;

use crate::{api::nfd, features::Attributes, files::yaml::Spellings};

/// A condition on the node's features, and the labels that the node gets if it holds.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct CustomRule {
    name: String,
    labels: Attributes,
    labels_template: String,
    vars: Attributes,
    vars_template: String,
    match_features: Vec<CustomTerm>,
    match_any: Vec<CustomAlternative>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct CustomAlternative {
    match_features: Vec<CustomTerm>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
struct CustomTerm {
    feature: String,
    #[schemars(with = "Value")]
    match_expressions: Option<ShortOrLong<BTreeMap<String, Option<CustomExpression>>>>,
    #[schemars(with = "Value")]
    match_name: Option<CustomExpression>,
}

type CustomExpression = ShortOrLong<LongExpression>;

#[derive(Default)]
struct LongExpression(nfd::Expression);

/// A value in short form (a scalar, or a list of scalars) or in long form (a map).
enum ShortOrLong<T> {
    Short(Vec<String>),
    Long(T),
}

impl From<CustomRule> for nfd::Rule {
    fn from(rule: CustomRule) -> Self {
        let terms = |terms: Vec<CustomTerm>| terms.into_iter().map(Into::into).collect();
        let alternative = |one: CustomAlternative| nfd::Alternative {
            match_features: terms(one.match_features),
        };
        Self {
            name: rule.name,
            labels: rule.labels,
            labels_template: rule.labels_template,
            vars: rule.vars,
            vars_template: rule.vars_template,
            match_features: terms(rule.match_features),
            match_any: rule.match_any.into_iter().map(alternative).collect(),
            ..Self::default()
        }
    }
}

impl From<CustomTerm> for nfd::Term {
    fn from(term: CustomTerm) -> Self {
        let listed = |entry: String| match entry.split_once('=') {
            Some((name, value)) => (name.into(), Some(ShortOrLong::Short(vec![value.into()]))),
            None => (entry, None),
        };
        let expressions = term.match_expressions.map(|forms| {
            let map = match forms {
                ShortOrLong::Short(entries) => entries.into_iter().map(listed).collect(),
                ShortOrLong::Long(map) => map,
            };
            map.into_iter().map(|(name, e)| (name, expand(e))).collect()
        });
        Self {
            feature: term.feature,
            match_expressions: expressions,
            match_name: term.match_name.map(|name| expand(Some(name))),
        }
    }
}

/// Expands a short form: no value means `Exists`, and a scalar or a list means `In`.
fn expand(expression: Option<CustomExpression>) -> nfd::Expression {
    let (op, value) = match expression {
        None => ("Exists", Vec::new()),
        Some(ShortOrLong::Short(values)) => ("In", values),
        Some(ShortOrLong::Long(LongExpression(expression))) => return expression,
    };
    nfd::Expression {
        op: op.into(),
        value,
        ..nfd::Expression::default()
    }
}

impl<'de> Deserialize<'de> for LongExpression {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for LongExpression {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map with op and value")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            match key.to_ascii_lowercase().as_str() {
                "op" => self.0.op = map.next_value()?,
                "value" => match map.next_value::<Option<ShortOrLong<de::IgnoredAny>>>()? {
                    None => {}
                    Some(ShortOrLong::Short(values)) => self.0.value = values,
                    Some(ShortOrLong::Long(_)) => {
                        return Err(de::Error::custom("value must be a scalar or a list"));
                    }
                },
                // NFD's worker compares integers for every type but `version`, so other types are
                // ignored rather than refused.
                "type" => {
                    let written = map.next_value::<String>()?;
                    if written == "version" {
                        self.0.r#type = written;
                    }
                }
                _ => _ = map.next_value::<de::IgnoredAny>()?,
            }
        }
        Ok(self)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for ShortOrLong<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ShortOrLongVisitor(PhantomData))
    }
}

struct ShortOrLongVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for ShortOrLongVisitor<T> {
    type Value = ShortOrLong<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a scalar, a list or a map")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        Ok(ShortOrLong::Short(vec![text.into()]))
    }

    /// Items are taken as written. NFD refuses a list with an unquoted number or boolean, so no
    /// existing label depends on how Go would respell one.
    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
        let items = Vec::<Spellings>::deserialize(SeqAccessDeserializer::new(list))?;
        let written = items
            .into_iter()
            .filter_map(|item| item.0.into_iter().next());
        Ok(ShortOrLong::Short(written.collect()))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        T::deserialize(MapAccessDeserializer::new(map)).map(ShortOrLong::Long)
    }
}
