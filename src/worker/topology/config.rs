//! The resources to leave out. NFD's `nfd-topology-updater.conf` loads as it is.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::files::config::ConfigFile;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct TopologyConfig {
    /// Names of resources, by the name of a node or `*` for all.
    exclude_list: BTreeMap<String, Vec<String>>,
}

impl ConfigFile for TopologyConfig {}

impl TopologyConfig {
    pub fn excludes(&self, node: &str, resource: &str) -> bool {
        let lists = [node, "*"].map(|key| self.exclude_list.get(key));
        lists
            .into_iter()
            .flatten()
            .flatten()
            .any(|it| it == resource)
    }
}
