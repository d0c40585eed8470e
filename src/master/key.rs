//! The name of an object other than a Node.

use std::fmt;

use kube::api::ObjectMeta;

/// An object's name and namespace. Keys sort by name first, which is the order in which objects
/// apply.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectKey {
    pub name: String,
    /// Empty for a cluster-scoped object.
    pub namespace: String,
}

impl From<&ObjectMeta> for ObjectKey {
    fn from(metadata: &ObjectMeta) -> Self {
        Self {
            name: metadata.name.clone().unwrap_or_default(),
            namespace: metadata.namespace.clone().unwrap_or_default(),
        }
    }
}

/// Parses `name` or `namespace/name`.
impl From<&str> for ObjectKey {
    fn from(written: &str) -> Self {
        let (namespace, name) = written.split_once('/').unwrap_or(("", written));
        Self {
            name: name.into(),
            namespace: namespace.into(),
        }
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        write!(formatter, "{}{slash}{}", self.namespace, self.name)
    }
}
