//! What each alias stands for, in one table for each namespace.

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MappingKind {
    Function,
    Region,
}

/// What the runtime's hook is to load.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bitstream {
    pub interface_id: String,
    pub afu_id: String,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Mapping {
    /// The name under which the device plugin offers it.
    pub resource: String,
    pub mode: Mode,
    /// In mode `region` alone.
    pub bitstream: Option<Bitstream>,
}

/// Why an object maps nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error("its mapping has the mode {0:?}, which is neither af nor region")]
    Mode(String),
    #[error("the interfaceId and afuId of its mapping must add up to an even number of hex digits")]
    Ids,
    #[error("the IDs of its mapping come to {0}, which Kubernetes does not take for a name")]
    Name(String),
    #[error("its mapping lacks a field")]
    Unreadable,
}

/// One object.
#[derive(Debug)]
pub struct Entry {
    /// Its `resourceVersion`, which orders changes in the same way for every replica.
    version: u128,
    mapping: Result<Mapping, Flaw>,
}

impl Entry {
    pub fn of_function(object: &DeserializeGuard<AcceleratorFunction>) -> Self {
        Self::new(object, |AcceleratorFunction { spec, .. }| {
            match spec.mode.as_str() {
                "af" => {
                    let resource = function_resource(&spec.interface_id, &spec.afu_id);
                    let resource = resource.ok_or(Flaw::Ids)?;
                    names::check_key(&resource).map_err(|_| Flaw::Name(shorten(&resource, 128)))?;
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
                // Intel's CRD admits any that starts with `af` or ends with `region`.
                other => Err(Flaw::Mode(other.into())),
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
        map: impl FnOnce(&K) -> Result<Mapping, Flaw>,
    ) -> Self {
        let version = object.meta().resource_version.as_deref();
        Self {
            version: version.and_then(|it| it.parse().ok()).unwrap_or_default(),
            mapping: object.0.as_ref().map_or(Err(Flaw::Unreadable), map),
        }
    }
}

/// One namespace's objects, by name. No name has an empty map.
#[derive(Default)]
pub struct Aliases(BTreeMap<String, BTreeMap<MappingKind, Entry>>);

impl Aliases {
    /// What `alias`, a resource's whole name, stands for.
    pub fn get(&self, alias: &str) -> Option<&Result<Mapping, Flaw>> {
        newest(self.0.get(alias.strip_prefix(RESOURCE_PREFIX)?)?)
    }

    /// The mappings that give this real name.
    pub fn yielding(&self, resource: &str) -> Vec<&Mapping> {
        let all = self.0.values().filter_map(newest).flatten();
        all.filter(|mapping| mapping.resource == resource).collect()
    }
}

/// The two kinds share their aliases, and the later change wins.
fn newest(objects: &BTreeMap<MappingKind, Entry>) -> Option<&Result<Mapping, Flaw>> {
    let entry = objects.values().max_by_key(|entry| entry.version)?;
    Some(&entry.mapping)
}

/// By namespace. None has an empty table.
#[derive(Default)]
pub struct Mappings(RwLock<HashMap<String, Aliases>>);

impl Mappings {
    pub fn with<T>(&self, namespace: &str, read: impl FnOnce(&Aliases) -> T) -> T {
        read(self.0.read().get(namespace).unwrap_or(&Aliases::default()))
    }

    /// Readers see all of a change or none.
    pub fn apply(&self, kind: MappingKind, change: WatchUpdate<Entry>) {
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
    fn remove(&mut self, kind: MappingKind, goes: impl Fn(&str) -> bool) {
        self.0.retain(|name, objects| {
            if goes(name) {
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

    pub fn function(version: u32, mode: &str, interface: &str, afu: &str) -> Entry {
        let spec = json!({"mode": mode, "interfaceId": interface, "afuId": afu});
        Entry::of_function(&from_value(object(version, &spec)).unwrap())
    }

    pub fn region(version: u32, interface: &str) -> Entry {
        let spec = json!({"interfaceId": interface});
        Entry::of_region(&from_value(object(version, &spec)).unwrap())
    }

    fn mode(mappings: &Mappings, name: &str) -> Option<Result<Mode, Flaw>> {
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
        assert!(mappings.with("team", |it| it.yielding(&hidden).is_empty()));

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
    fn a_flawed_object_says_why() {
        let lacking = Entry::of_region(&from_value(object(1, &json!({}))).unwrap());
        for (entry, flaw) in [
            (
                function(1, "afx", "11111111", "22222222"),
                Flaw::Mode("afx".into()),
            ),
            (function(1, "af", "11111111", "222222222"), Flaw::Ids),
            (
                function(1, "af", "11111111", "ffffffffff"),
                Flaw::Name("fpga.intel.com/af-111.fff.EREREf______".into()),
            ),
            (lacking, Flaw::Unreadable),
        ] {
            assert_eq!(entry.mapping, Err(flaw));
        }
    }
}
