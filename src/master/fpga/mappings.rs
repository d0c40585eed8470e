//! The aliases that [`AcceleratorFunction`] and [`FpgaRegion`] objects define, in one table for
//! each namespace.
//!
//! An *alias* is the name of such an object, which a pod may use as a resource name. The *real
//! name* is the one under which the device plugin offers the resource.

use std::collections::{BTreeMap, HashMap};

use kube::{Resource, core::DeserializeGuard};
use parking_lot::RwLock;

use crate::{
    api::fpga::{
        AcceleratorFunction, FpgaRegion, Mode, RESOURCE_PREFIX, function_resource, region_resource,
    },
    features::names,
    master::{cache::WatchUpdate, key::ObjectKey},
    text::shorten,
};

/// The kind of object that defines an alias: an [`AcceleratorFunction`] or an [`FpgaRegion`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MappingKind {
    Function,
    Region,
}

/// Identifies the bitstream that the container runtime's hook programs into an FPGA.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bitstream {
    pub interface_id: String,
    pub afu_id: String,
}

/// What an alias stands for.
#[derive(Debug, PartialEq, Eq)]
pub struct Mapping {
    /// The resource's real name.
    pub resource: String,
    pub mode: Mode,
    /// The bitstream to program, which only mode `region` has.
    pub bitstream: Option<Bitstream>,
}

/// Why an object defines no usable mapping.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MappingError {
    #[error("its mapping has the mode {0:?}, which is neither af nor region")]
    Mode(String),
    #[error("the interfaceId and afuId of its mapping must add up to an even number of hex digits")]
    Ids,
    #[error("the IDs of its mapping give the resource name {0}, which is not valid in Kubernetes")]
    Name(String),
    #[error("its mapping lacks a field")]
    Unreadable,
}

/// The mapping that one object defines.
#[derive(Debug)]
pub struct MappingEntry {
    /// The object's `resourceVersion`, which orders changes in the same way on every replica.
    version: u128,
    mapping: Result<Mapping, MappingError>,
}

impl MappingEntry {
    pub fn of_function(object: &DeserializeGuard<AcceleratorFunction>) -> Self {
        Self::new(object, |AcceleratorFunction { spec, .. }| {
            match spec.mode.as_str() {
                "af" => {
                    let resource = function_resource(&spec.interface_id, &spec.afu_id);
                    let resource = resource.ok_or(MappingError::Ids)?;
                    names::check_key(&resource)
                        .map_err(|_| MappingError::Name(shorten(&resource, 128)))?;
                    Ok(Mapping {
                        resource,
                        mode: Mode::Af,
                        bitstream: None,
                    })
                }
                "region" => Ok(Mapping {
                    resource: region_resource(&spec.interface_id),
                    mode: Mode::Region,
                    bitstream: Some(Bitstream {
                        interface_id: spec.interface_id.clone(),
                        afu_id: spec.afu_id.clone(),
                    }),
                }),
                // Intel's CRD accepts any mode that starts with `af` or ends with `region`.
                other => Err(MappingError::Mode(other.into())),
            }
        })
    }

    pub fn of_region(object: &DeserializeGuard<FpgaRegion>) -> Self {
        Self::new(object, |region| {
            Ok(Mapping {
                resource: region_resource(&region.spec.interface_id),
                mode: Mode::Regiondevel,
                bitstream: None,
            })
        })
    }

    fn new<K: Resource>(
        object: &DeserializeGuard<K>,
        map: impl FnOnce(&K) -> Result<Mapping, MappingError>,
    ) -> Self {
        let version = object.meta().resource_version.as_deref();
        Self {
            version: version.and_then(|it| it.parse().ok()).unwrap_or_default(),
            mapping: object.0.as_ref().map_or(Err(MappingError::Unreadable), map),
        }
    }
}

/// One namespace's objects, by name. No name has an empty map.
#[derive(Default)]
pub struct Aliases(BTreeMap<String, BTreeMap<MappingKind, MappingEntry>>);

impl Aliases {
    /// Looks up `alias`, which is a full resource name including its prefix.
    pub fn get(&self, alias: &str) -> Option<&Result<Mapping, MappingError>> {
        newest(self.0.get(alias.strip_prefix(RESOURCE_PREFIX)?)?)
    }

    /// Returns the mappings whose real name is `resource`.
    pub fn with_real_name(&self, resource: &str) -> Vec<&Mapping> {
        let all = self.0.values().filter_map(newest).flatten();
        all.filter(|mapping| mapping.resource == resource).collect()
    }
}

/// Picks among the objects of one name. Both kinds share one set of aliases, and the object that
/// was changed last wins.
fn newest(objects: &BTreeMap<MappingKind, MappingEntry>) -> Option<&Result<Mapping, MappingError>> {
    let entry = objects.values().max_by_key(|entry| entry.version)?;
    Some(&entry.mapping)
}

/// The aliases of each namespace. No namespace has an empty table.
#[derive(Default)]
pub struct Mappings(RwLock<HashMap<String, Aliases>>);

impl Mappings {
    /// Calls `read` with the aliases of `namespace`, under a read lock.
    pub fn with<T>(&self, namespace: &str, read: impl FnOnce(&Aliases) -> T) -> T {
        read(self.0.read().get(namespace).unwrap_or(&Aliases::default()))
    }

    /// Applies a change from the watch of `kind`. Readers see all of the change or none of it.
    pub fn apply(&self, kind: MappingKind, change: WatchUpdate<MappingEntry>) {
        let mut tables = self.0.write();
        let added = match change {
            WatchUpdate::Put(key, entry) => vec![(key, entry)],
            WatchUpdate::Delete(key) => {
                if let Some(aliases) = tables.get_mut(&key.namespace) {
                    aliases.remove(kind, |name| name == key.name);
                    if aliases.0.is_empty() {
                        tables.remove(&key.namespace);
                    }
                }
                return;
            }
            WatchUpdate::Unlisted(_) => return,
            WatchUpdate::Replace(listed) => {
                tables.retain(|_, aliases| {
                    aliases.remove(kind, |_| true);
                    !aliases.0.is_empty()
                });
                listed
            }
        };
        for (ObjectKey { name, namespace }, entry) in added {
            let aliases = tables.entry(namespace).or_default();
            aliases.0.entry(name).or_default().insert(kind, entry);
        }
    }
}

impl Aliases {
    fn remove(&mut self, kind: MappingKind, should_remove: impl Fn(&str) -> bool) {
        self.0.retain(|name, objects| {
            if should_remove(name) {
                objects.remove(&kind);
            }
            !objects.is_empty()
        });
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    pub fn key(name: &str) -> ObjectKey {
        ObjectKey {
            name: name.into(),
            namespace: "team".into(),
        }
    }

    fn object(version: u32, spec: &Value) -> Value {
        json!({"metadata": {"resourceVersion": version.to_string()}, "spec": spec})
    }

    pub fn function(version: u32, mode: &str, interface: &str, afu: &str) -> MappingEntry {
        let spec = json!({"mode": mode, "interfaceId": interface, "afuId": afu});
        MappingEntry::of_function(&from_value(object(version, &spec)).unwrap())
    }

    pub fn region(version: u32, interface: &str) -> MappingEntry {
        let spec = json!({"interfaceId": interface});
        MappingEntry::of_region(&from_value(object(version, &spec)).unwrap())
    }

    fn mode(mappings: &Mappings, name: &str) -> Option<Result<Mode, MappingError>> {
        mappings.with("team", |aliases| {
            let found = aliases.get(&format!("{RESOURCE_PREFIX}{name}"))?;
            Some(found.as_ref().map(|it| it.mode).map_err(Clone::clone))
        })
    }

    #[test]
    fn of_two_kinds_with_one_name_the_later_change_wins_in_whichever_order_they_arrive() {
        let mappings = Mappings::default();
        mappings.apply(
            MappingKind::Region,
            WatchUpdate::Put(key("a"), region(10, "11111111")),
        );
        let older = function(9, "region", "22222222", "33333333");
        mappings.apply(MappingKind::Function, WatchUpdate::Put(key("a"), older));
        assert_eq!(mode(&mappings, "a"), Some(Ok(Mode::Regiondevel)));
        let hidden = region_resource("22222222");
        assert!(mappings.with("team", |it| it.with_real_name(&hidden).is_empty()));

        mappings.apply(MappingKind::Region, WatchUpdate::Delete(key("a")));
        assert_eq!(mode(&mappings, "a"), Some(Ok(Mode::Region)));
        mappings.apply(MappingKind::Function, WatchUpdate::Delete(key("a")));
        assert!(mappings.0.read().is_empty());
    }

    #[test]
    fn a_list_replaces_only_its_own_kind() {
        let mappings = Mappings::default();
        let af = || function(1, "af", "11111111", "22222222");
        mappings.apply(
            MappingKind::Region,
            WatchUpdate::Put(key("r"), region(1, "11111111")),
        );
        mappings.apply(MappingKind::Function, WatchUpdate::Put(key("old"), af()));
        mappings.apply(
            MappingKind::Function,
            WatchUpdate::Replace(vec![(key("new"), af())]),
        );
        assert_eq!(
            ["r", "old", "new"].map(|name| mode(&mappings, name)),
            [Some(Ok(Mode::Regiondevel)), None, Some(Ok(Mode::Af))]
        );
    }

    #[test]
    fn an_invalid_object_has_an_error_that_says_why() {
        let incomplete = MappingEntry::of_region(&from_value(object(1, &json!({}))).unwrap());
        for (entry, error) in [
            (
                function(1, "afx", "11111111", "22222222"),
                MappingError::Mode("afx".into()),
            ),
            (
                function(1, "af", "11111111", "222222222"),
                MappingError::Ids,
            ),
            (
                function(1, "af", "11111111", "ffffffffff"),
                MappingError::Name("fpga.intel.com/af-111.fff.EREREf______".into()),
            ),
            (incomplete, MappingError::Unreadable),
        ] {
            assert_eq!(entry.mapping, Err(error));
        }
    }
}
