//! NFD's objects in the cluster, read and written with the admin's own credential.

use std::collections::BTreeMap;

use anyhow::Context;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, PostParams},
};

use super::bridge::HandBackRole;
use crate::{
    api::{
        cluster::{self, CallError},
        nfd::{NODE_NAME_LABEL, NodeFeature, NodeFeatureRule, WORKER_VERSION_ANNOTATION},
    },
    rules::RuleSet,
};

/// Pages are small because even a NodeFeature's metadata is large: `managedFields` names each of
/// its features.
const PAGE_SIZE: u32 = 100;

/// The metadata of a NodeFeature that a hand-back needs.
pub struct NodeFeatureRef {
    pub namespace: String,
    pub name: String,
    /// Its part in a hand-back, if it has one.
    pub role: Option<HandBackRole>,
    pub is_from_nfd_worker: bool,
}

/// Reads and writes NodeFeatures and NodeFeatureRules.
pub struct NfdClient(pub Client);

impl NfdClient {
    /// Lists every NodeFeature, grouped by the name of its node.
    pub async fn by_node(&self) -> anyhow::Result<BTreeMap<String, Vec<NodeFeatureRef>>> {
        let api = Api::<NodeFeature>::all(self.0.clone());
        let list_page = async |page: &ListParams| api.list_metadata(page).await;
        let listed = cluster::list_all(PAGE_SIZE, list_page, |object| {
            let node = object.labels().get(NODE_NAME_LABEL)?.clone();
            let entry = NodeFeatureRef {
                namespace: object.namespace().unwrap_or_default(),
                name: object.name_any(),
                role: HandBackRole::of(&object),
                is_from_nfd_worker: (object.annotations()).contains_key(WORKER_VERSION_ANNOTATION),
            };
            Some((node, entry))
        });
        let mut nodes = BTreeMap::<_, Vec<_>>::new();
        for (node, entry) in listed.await.context("cannot list the NodeFeatures")? {
            nodes.entry(node).or_default().push(entry);
        }
        Ok(nodes)
    }

    /// Lists and compiles the NodeFeatureRules, in the order in which they run.
    pub async fn rules(&self) -> anyhow::Result<Vec<RuleSet>> {
        let api = Api::<NodeFeatureRule>::all(self.0.clone());
        let listed = cluster::call(api.list(&ListParams::default())).await;
        let mut objects = listed.context("cannot list the NodeFeatureRules")?.items;
        objects.sort_by_cached_key(ResourceExt::name_any);
        let compile = |it: &NodeFeatureRule| RuleSet::compile(&it.name_any(), &it.spec.rules);
        Ok(objects.iter().map(compile).collect())
    }

    pub async fn get(&self, entry: &NodeFeatureRef) -> Result<Option<NodeFeature>, CallError> {
        cluster::call(self.api_in(&entry.namespace).get_opt(&entry.name)).await
    }

    /// Creates `object`, or replaces the one of the same name. The old one's owner references are
    /// dropped.
    pub async fn put(&self, namespace: &str, mut object: NodeFeature) -> Result<(), CallError> {
        let (api, name) = (self.api_in(namespace), object.name_any());
        let params = PostParams {
            field_manager: Some(cluster::FIELD_MANAGER.into()),
            ..PostParams::default()
        };
        let old = cluster::call(api.get_metadata_opt(&name)).await?;
        object.metadata.resource_version = old.and_then(|old| old.resource_version());
        let written = match object.metadata.resource_version {
            Some(_) => cluster::call(api.replace(&name, &params, &object)).await,
            None => cluster::call(api.create(&params, &object)).await,
        };
        written.map(drop)
    }

    pub async fn delete(&self, entry: &NodeFeatureRef) -> Result<(), CallError> {
        let api = self.api_in(&entry.namespace);
        match cluster::call(api.delete(&entry.name, &DeleteParams::default())).await {
            Err(error) if !error.is_gone() => Err(error),
            _ => Ok(()),
        }
    }

    fn api_in(&self, namespace: &str) -> Api<NodeFeature> {
        Api::namespaced(self.0.clone(), namespace)
    }
}
