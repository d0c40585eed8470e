//! Decides what may be put on a Node. Workers' labels and rules' output pass the same checks.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::quantity::{Quantity, QuantityError};
use crate::api::nfd::Taint;
use crate::{
    features::names::{self, FEATURE_NAMESPACE, SyntaxError},
    gocompat::pattern::Pattern,
};

/// The namespace of nodemark's own annotations. Rules and workers may not use it.
pub const OWN_NAMESPACE: &str = "nodemark.io";
const PROFILE_NAMESPACE: &str = "profile.node.kubernetes.io";
const MAX_ANNOTATION_BYTES: usize = 1024;

/// The kinds of thing that nodemark puts on a Node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ItemKind {
    Label,
    Annotation,
    Resource,
    Taint,
}

/// A set of item keys, each with its kind. A taint's key is `key:Effect`.
pub type ItemKeys = BTreeSet<(ItemKind, String)>;

impl ItemKind {
    pub const ALL: [Self; 4] = [Self::Label, Self::Annotation, Self::Resource, Self::Taint];

    pub fn name(self) -> &'static str {
        match self {
            Self::Label => "label",
            Self::Annotation => "annotation",
            Self::Resource => "resource",
            Self::Taint => "taint",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }

    /// Names the setting that puts this kind in [`Policy::disabled`].
    pub fn why_disabled(self) -> &'static str {
        match self {
            Self::Label => "restrictions.disableLabels is set",
            Self::Annotation => "restrictions.disableAnnotations is set",
            Self::Resource => "restrictions.disableExtendedResources is set",
            Self::Taint => "taints are off without --enable-taints or enableTaints",
        }
    }
}

/// The admin's settings that restrict what is published.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    /// Leave keys without a namespace as they are, instead of adding [`FEATURE_NAMESPACE`].
    pub bare_keys: bool,
    /// `denyLabelNs`: exact names, or `*suffix`.
    pub denied_label_namespaces: Vec<String>,
    /// `extraLabelNs`: exact names, which override every denial.
    pub extra_label_namespaces: Vec<String>,
    /// `labelWhiteList`: must match a label's name, without its namespace.
    pub label_pattern: Option<Pattern>,
    /// Items of these kinds are not published, and existing ones are removed.
    pub disabled: Vec<ItemKind>,
}

/// Why one item is dropped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DropCause {
    #[error(transparent)]
    Syntax(#[from] SyntaxError),
    #[error("its namespace is reserved")]
    Reserved,
    #[error("its namespace is in denyLabelNs")]
    Denied,
    #[error("its name does not match labelWhiteList")]
    Unlisted,
    #[error("{}", .0.why_disabled())]
    Disabled(ItemKind),
    #[error("its key needs a namespace, as in example.com/key")]
    Bare,
    #[error("the value is longer than {MAX_ANNOTATION_BYTES} bytes")]
    TooLong,
    #[error(transparent)]
    Quantity(#[from] QuantityError),
    #[error("the value is not a whole number")]
    Fraction,
    #[error("the effect must be NoSchedule, PreferNoSchedule or NoExecute")]
    Effect,
    #[error("timeAdded is not a time such as 2030-01-31T12:00:00Z")]
    Time,
    /// An `@` value could not be resolved. The message is already escaped.
    #[error("{0}")]
    Unresolved(String),
    #[error("together with {others} more from the same source, it is too much for one Node")]
    TooMuch { others: usize },
}

impl DropCause {
    /// Whether the item itself is invalid, as opposed to being excluded by the admin's config.
    pub fn is_mistake(&self) -> bool {
        !matches!(self, Self::Denied | Self::Unlisted | Self::Disabled(_))
    }
}

impl Policy {
    /// Checks a label's syntax, its namespace and its name.
    pub fn check_label(&self, key: &str, value: &str) -> Result<(), DropCause> {
        names::check_key(key)?;
        names::check_value(value)?;
        let (namespace, name) = names::split(key);
        let namespace = namespace.unwrap_or_default();
        if !self
            .extra_label_namespaces
            .iter()
            .any(|extra| extra == namespace)
        {
            check_namespace(namespace, &[FEATURE_NAMESPACE, PROFILE_NAMESPACE])?;
            let denies = |entry: &String| {
                entry
                    .strip_prefix('*')
                    .map_or(entry == namespace, |suffix| namespace.ends_with(suffix))
            };
            if self.denied_label_namespaces.iter().any(denies) {
                return Err(DropCause::Denied);
            }
        }
        match &self.label_pattern {
            Some(pattern) if !pattern.is_match(name) => Err(DropCause::Unlisted),
            _ => Ok(()),
        }
    }

    /// Whether an item with this key could be published, whatever its value.
    pub fn permits(&self, kind: ItemKind, key: &str) -> Result<(), DropCause> {
        match kind {
            ItemKind::Label => self.check_label(key, ""),
            ItemKind::Annotation => check_annotation(key, ""),
            ItemKind::Resource => check_resource(key, "1").map(drop),
            ItemKind::Taint => {
                let (key, _) = Taint::split_identity(key);
                check_key(key)?.ok_or(DropCause::Bare).map(drop)
            }
        }?;
        if self.disabled.contains(&kind) {
            return Err(DropCause::Disabled(kind));
        }
        Ok(())
    }
}

pub fn check_annotation(key: &str, value: &str) -> Result<(), DropCause> {
    check_key(key)?;
    (value.len() <= MAX_ANNOTATION_BYTES)
        .then_some(())
        .ok_or(DropCause::TooLong)
}

/// Checks an extended resource as the API server would, because one value that the server refuses
/// fails the write of all the others.
pub fn check_resource(key: &str, value: &str) -> Result<Quantity, DropCause> {
    let is_kubelet_resource = ["cpu", "memory", "pods", "ephemeral-storage"].contains(&key)
        || key.starts_with("hugepages-");
    let namespace = check_key(key)?;
    if is_kubelet_resource && namespace.is_none() {
        return Err(DropCause::Bare);
    }
    let quantity: Quantity = value.parse()?;
    // Kubernetes counts its own namespaces as native, and lets only those have fractions.
    let native = namespace.is_none_or(|namespace| namespace.ends_with("kubernetes.io"));
    (native || quantity.is_whole())
        .then_some(quantity)
        .ok_or(DropCause::Fraction)
}

/// Checks a taint, and returns it with `timeAdded` in the only format that a Node accepts. The
/// CRD's schema allows other formats.
pub fn check_taint(mut taint: Taint) -> Result<Taint, DropCause> {
    check_key(&taint.key)?.ok_or(DropCause::Bare)?;
    names::check_value(&taint.value)?;
    if let Some(written) = &mut taint.time_added {
        let time: Timestamp = written.parse().map_err(|_| DropCause::Time)?;
        *written = format!("{time:.0}");
    }
    taint.known_effect().ok_or(DropCause::Effect)?;
    Ok(taint)
}

/// Checks the key of an annotation, resource or taint, and returns its namespace.
fn check_key(key: &str) -> Result<Option<&str>, DropCause> {
    names::check_key(key)?;
    let (namespace, _) = names::split(key);
    check_namespace(namespace.unwrap_or_default(), &[FEATURE_NAMESPACE])?;
    Ok(namespace)
}

fn check_namespace(namespace: &str, exceptions: &[&str]) -> Result<(), DropCause> {
    let within = |domain: &str| {
        namespace
            .strip_suffix(domain)
            .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    };
    let reserved = within("kubernetes.io") && !exceptions.iter().any(|domain| within(domain));
    if reserved || namespace == OWN_NAMESPACE {
        Err(DropCause::Reserved)
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_label_in(policy: &Policy, namespace: &str) -> Result<(), DropCause> {
        policy.check_label(&format!("{namespace}/gpu"), "true")
    }

    #[test]
    fn kubernetes_own_namespaces_are_reserved_but_for_two() {
        let policy = Policy::default();
        for namespace in [
            "kubernetes.io",
            "node-role.kubernetes.io",
            "xfeature.node.kubernetes.io",
            "nodemark.io",
        ] {
            assert_eq!(
                check_label_in(&policy, namespace),
                Err(DropCause::Reserved),
                "{namespace}"
            );
        }
        for namespace in [
            FEATURE_NAMESPACE,
            "a.profile.node.kubernetes.io",
            "k8s.io",
            "mykubernetes.io",
        ] {
            assert_eq!(check_label_in(&policy, namespace), Ok(()), "{namespace}");
        }
        assert_eq!(
            check_annotation("profile.node.kubernetes.io/x", ""),
            Err(DropCause::Reserved)
        );
        assert_eq!(
            check_annotation("nfd.node.kubernetes.io/feature-labels", ""),
            Err(DropCause::Reserved)
        );
    }

    #[test]
    fn extra_namespaces_override_every_denial_but_not_the_syntax() {
        let policy = Policy {
            denied_label_namespaces: vec!["*.example.com".into(), "vendor.io".into()],
            extra_label_namespaces: vec!["a.example.com".into(), "node-role.kubernetes.io".into()],
            ..Policy::default()
        };
        for namespace in [
            "a.example.com",
            "example.com",
            "sub.vendor.io",
            "node-role.kubernetes.io",
        ] {
            assert_eq!(check_label_in(&policy, namespace), Ok(()), "{namespace}");
        }
        for namespace in ["b.example.com", "vendor.io"] {
            assert_eq!(
                check_label_in(&policy, namespace),
                Err(DropCause::Denied),
                "{namespace}"
            );
        }
        assert_eq!(
            policy.check_label("node-role.kubernetes.io/x", "a b"),
            Err(SyntaxError::Value.into())
        );
    }

    #[test]
    fn the_label_pattern_sees_only_the_name() {
        let policy = Policy {
            label_pattern: "^gpu|vendor".parse().ok(),
            ..Policy::default()
        };
        assert_eq!(check_label_in(&policy, "example.com"), Ok(()));
        assert_eq!(
            policy.check_label("vendor.io/cpu", ""),
            Err(DropCause::Unlisted)
        );
    }

    #[test]
    fn what_the_api_server_would_refuse_is_dropped_here() {
        assert_eq!(
            check_resource("vendor.io/x", "500m"),
            Err(DropCause::Fraction)
        );
        assert!(check_resource("feature.node.kubernetes.io/x", "500m").is_ok());
        assert_eq!(check_resource("memory", "1"), Err(DropCause::Bare));
        assert_eq!(
            check_annotation("vendor.io/x", &"x".repeat(1025)),
            Err(DropCause::TooLong)
        );
        let taint = |key: &str, value: &str, effect: &str| {
            check_taint(Taint {
                key: key.into(),
                value: value.into(),
                effect: effect.into(),
                time_added: None,
            })
            .map(drop)
        };
        assert_eq!(taint("vendor.io/x", "", "NoExecute"), Ok(()));
        assert_eq!(taint("x", "", "NoExecute"), Err(DropCause::Bare));
        assert_eq!(
            taint("vendor.io/x", "a,b", "NoExecute"),
            Err(SyntaxError::Value.into())
        );
        assert_eq!(
            taint("vendor.io/x", "", "noexecute"),
            Err(DropCause::Effect)
        );
    }
}
