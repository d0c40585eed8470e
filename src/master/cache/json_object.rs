//! A user's object that is held as JSON text until it is needed.
//!
//! One that cannot be decoded must not fail a whole list or watch. `kube`'s `DeserializeGuard`
//! ensures that too, but builds two generic trees of each object, which for a large one take dozens
//! of times the size of its text.

use std::{borrow::Cow, marker::PhantomData};

use kube::{Resource, api::ObjectMeta};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error as _},
};

use crate::text;

const MAX_ERROR_BYTES: usize = 600;

/// An object of kind `K`, of which only the metadata has been decoded.
#[derive(Clone, Debug)]
pub struct JsonObject<K> {
    metadata: ObjectMeta,
    json: Vec<u8>,
    kind: PhantomData<K>,
}

impl<K: DeserializeOwned> JsonObject<K> {
    /// Decodes the object. That fails only if the installed CRD is laxer than ours.
    pub fn decode(&self) -> Result<K, String> {
        serde_json::from_slice(&self.json).map_err(|error| {
            // The position is in a text that the user has never seen.
            let position = format!(" at line {} column {}", error.line(), error.column());
            text::showable(
                error.to_string().trim_end_matches(&position),
                MAX_ERROR_BYTES,
            )
        })
    }
}

impl<'de, K> Deserialize<'de> for JsonObject<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Head {
            #[serde(default)]
            metadata: ObjectMeta,
        }
        let mut json = Vec::new();
        serde_transcode::transcode(deserializer, &mut serde_json::Serializer::new(&mut json))
            .map_err(D::Error::custom)?;
        let Head { metadata } = serde_json::from_slice(&json).map_err(D::Error::custom)?;
        Ok(Self {
            metadata,
            json,
            kind: PhantomData,
        })
    }
}

impl<K: Resource> Resource for JsonObject<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(dynamic: &Self::DynamicType) -> Cow<'_, str> {
        K::kind(dynamic)
    }

    fn group(dynamic: &Self::DynamicType) -> Cow<'_, str> {
        K::group(dynamic)
    }

    fn version(dynamic: &Self::DynamicType) -> Cow<'_, str> {
        K::version(dynamic)
    }

    fn plural(dynamic: &Self::DynamicType) -> Cow<'_, str> {
        K::plural(dynamic)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[cfg(test)]
mod tests {
    use kube::{ResourceExt, api::WatchEvent};

    use super::*;
    use crate::api::nfd::NodeFeatureRule;

    #[test]
    fn an_object_that_cannot_be_decoded_still_has_its_name_and_gives_the_cause() {
        let decode = |rules| {
            let object =
                format!(r#"{{"metadata": {{"name": "o"}}, "spec": {{"rules": {rules}}}}}"#);
            let event = format!(r#"{{"object": {object}, "type": "ADDED"}}"#);
            let event: WatchEvent<JsonObject<NodeFeatureRule>> =
                serde_json::from_str(&event).unwrap();
            let WatchEvent::Added(object) = event else {
                panic!("{event:?}");
            };
            assert_eq!(object.name_any(), "o");
            object.decode().map(|it| it.spec.rules.len())
        };
        assert_eq!(decode(r#"[{"name": "r"}]"#), Ok(1));
        assert_eq!(decode("[{}]"), Err("missing field `name`".into()));
    }
}
